// For the tests of the JavaScript layer: copies `samples` to `echo` through JavaScript's own values.

import { define } from './pritok.js';

export const handler = define({
  describe: () => ({ name: 'Values', version: '1', on: ['samples'], writes: ['marks'], rebuild: 'blocks' }),
  setup: (context) => context.execute('CREATE TABLE IF NOT EXISTS marks (id int)'),
  handle: (context) => context.query('SELECT 1 / 0'),

  rebuild(context, after) {
    if (after) return null;
    for (const row of context.query('TABLE samples')) {
      const kinds = Object.values(row).map((value) => value?.constructor.name ?? 'null');
      console.log(kinds.join(' '));
      context.execute(`INSERT INTO echo VALUES (:${Object.keys(row).join(', :')})`, row);
    }
    for (let mark = 0; mark < 20; mark++) {
      const [first] = context.batches('TABLE samples');
      context.merge({ table: 'marks', key: ['id'], query: 'SELECT :mark AS id' }, { mark: mark * Math.sign(first.length) });
    }
    const misspelt = { table: 'marks', key: ['id'], query: 'SELECT 1 AS id', scop: 'true' };
    for (const mistake of [() => context.query('SELECT 1 AS a, 2 AS a'), () => context.merge(misspelt)]) {
      try {
        mistake();
      } catch (error) {
        console.log(`${error}`);
      }
    }
    return 'only';
  },
});
