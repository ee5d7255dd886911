import { define } from './pritok.js';

export const handler = define({
  describe: () => ({ name: 'PluginName', version: '0.1.0', on: ['Catalog_Nomenklatura'], writes: ['PluginName'] }),

  setup(context) {
    context.execute('CREATE TABLE IF NOT EXISTS {target_schema}."PluginName" (id uuid PRIMARY KEY, name text)');
  },

  handle(context) {
    const query = `
      SELECT "Ref_Key" AS id, "Description" AS name, is_deleted_or_empty
      FROM {schema}."Catalog_Nomenklatura" WHERE merged_on > :since`;
    context.merge({ table: 'PluginName', key: ['id'], query });
  },
});
