/** Every text in English and in Russian. `{}` stands for a value. */
const WORDS = {
  otherLanguage: ["Русский", "English"],
  updated: ["Updated at {}", "Обновлено в {}"],
  schema: ["schema {}", "схема {}"],
  cancel: ["Cancel", "Отмена"],
  ago: ["{} ago", "{} назад"],
  seconds: ["{} s", "{} с"],
  minutes: ["{} min", "{} мин"],
  hours: ["{} h", "{} ч"],
  days: ["{} d", "{} дн"],
  never: ["Never", "Ни разу"],

  ok: ["All is well", "Всё в порядке"],
  warning: ["Something needs attention", "Нужно внимание"],
  failing: ["The warehouse is not keeping up", "Хранилище отстаёт"],
  handlerFailing: ["The data has arrived, but a handler is failing", "Данные получены, но обработчик завершается ошибкой"],
  dataInDoubt: ["Some tables may be wrong", "Данные в некоторых таблицах могут быть неверны"],
  handlersBehind: ["Handlers that are behind: {} of {}.", "Отстают обработчики: {} из {}."],
  wholeError: ["Whole error", "Весь текст ошибки"],
  inDoubt: ["In doubt", "Под сомнением"],
  foundEqual: ["found equal", "сверено"],
  caughtUp: ["Changes made in 1C up to {} have arrived.", "Изменения, сделанные в 1С до {}, получены."],
  unknown: ["The status is unknown", "Состояние неизвестно"],
  noAnswer: ["Pritok does not answer. Is it running?", "Pritok не отвечает. Он запущен?"],
  locked: ["A token is needed", "Нужен токен"],
  enterToken: ["Enter the token", "Ввести токен"],
  tokenHelp: ["It is the value of PRITOK_API_TOKEN in Pritok's settings.", "Это значение PRITOK_API_TOKEN в настройках Pritok."],
  tokenWrong: ["That token is wrong.", "Токен не подошёл."],
  tokenUnset: ["Set PRITOK_API_TOKEN in Pritok's settings, and restart it.", "Задайте PRITOK_API_TOKEN в настройках Pritok и перезапустите его."],
  proceed: ["Continue", "Продолжить"],

  sources: ["Sources", "Источники"],
  sinceCaughtUp: ["last caught up with 1C", "последняя сверка с очередью 1С"],
  fresh: ["Fresh", "Актуально"],
  stale: ["Behind", "Отстаёт"],
  starting: ["First reading", "Первое чтение"],
  unread: ["Not being read", "Не читается"],
  failed: ["Failing", "Ошибка"],
  lastPackage: ["Last package", "Последний пакет"],
  packageNumber: ["No. {}", "№ {}"],
  node: ["Node", "Узел"],

  throughput: ["Rows written", "Записано строк"],
  changes: ["Changes", "Изменения"],
  full: ["Full loads", "Полные выгрузки"],

  objects: ["1C objects", "Объекты 1С"],
  object: ["Object and its table", "Объект и его таблица"],
  rows: ["Rows, about", "Строк, примерно"],
  changed: ["Last change", "Последнее изменение"],
  fullLoad: ["Full load", "Полная выгрузка"],
  find: ["Find, or name an object to load", "Поиск или имя объекта для выгрузки"],
  loadNamed: ["Load this object", "Выгрузить этот объект"],
  noObjects: ["None yet. An object appears with its first change or full load.", "Пока нет. Объект появится после первого изменения или полной выгрузки."],
  noMatch: ["No object in the warehouse has such a name.", "В хранилище нет объекта с таким именем."],
  queued: ["Queued", "В очереди"],
  loading: ["Loading", "Идёт"],
  paused: ["Interrupted", "Прервана"],
  loaded: ["Done", "Выполнена"],
  readOf: ["{} of {}", "{} из {}"],
  modified: ["rows changed: {}", "изменено строк: {}"],

  tables: ["SQL Server tables", "Таблицы SQL Server"],
  table: ["Source and target", "Источник и приёмник"],
  sinceAllRan: ["every table last ran", "последний проход по всем таблицам"],
  tableCount: ["Tables", "Таблиц"],
  lastSuccess: ["Last success", "Последний успех"],
  copied: ["Rows in the last run", "Строк за проход"],
  "mode-incremental": ["from its journal", "по журналу"],
  "mode-full": ["whole each time", "каждый раз целиком"],
  reloadRequested: ["Reload requested", "Запрошена перезагрузка"],

  handlers: ["Handlers", "Обработчики"],
  wholeBecause: ["Recomputed whole, because of {}", "Пересчитывается целиком. Причина: {}"],
  refreshedOn: ["Also refreshed on the timetable {}", "Также обновляется по расписанию {}"],
  handler: ["Handler and its tables", "Обработчик и его таблицы"],
  state: ["State", "Состояние"],
  lag: ["Lag", "Отставание"],
  lastRebuild: ["Last rebuild", "Последняя пересборка"],
  current: ["Up to date", "Актуален"],
  due: ["Catching up", "Догоняет"],
  disabled: ["Disabled", "Выключен"],
  unrun: ["Not running", "Не запущен"],
  waiting: ["Waiting for", "Ждёт таблицу"],
  rebuildRequested: ["Rebuild requested", "Запрошена пересборка"],
  rebuilding: ["Rebuilding", "Пересборка"],
  doneUpTo: ["done up to {}", "готово по {}"],

  quarantine: ["Quarantine", "Карантин"],
  emptyQuarantine: ["Empty: everything that 1C sent has been stored.", "Пусто: всё, что прислала 1С, записано."],
  entries: ["Entries", "Записей"],
  oldest: ["Oldest", "Самая ранняя"],
  reason: ["Latest reason", "Последняя причина"],

  "full-load": ["Load in full", "Выгрузить"],
  "full-load?": ["Load {} in full?", "Выгрузить {} полностью?"],
  "full-load!": ["Pritok reads the whole object from 1C, which adds load on 1C. Changes keep arriving meanwhile.", "Pritok прочитает из 1С весь объект, это нагрузит 1С. Обмен изменениями не остановится."],
  "force-full": ["Reload", "Перезагрузить"],
  "force-full?": ["Reload {}?", "Перезагрузить {}?"],
  "force-full!": ["Pritok reads the whole table from SQL Server again.", "Pritok заново прочитает всю таблицу из SQL Server."],
  rebuild: ["Rebuild", "Пересобрать"],
  "rebuild?": ["Rebuild {}?", "Пересобрать {}?"],
  "rebuild!": ["The handler computes its tables again from the warehouse. 1C is not involved.", "Обработчик заново рассчитает свои таблицы по данным хранилища. 1С не затрагивается."],
  enable: ["Enable", "Включить"],
  disable: ["Disable", "Выключить"],
  "full-load.": ["The load of {} is queued", "Выгрузка {} поставлена в очередь"],
  "force-full.": ["{} will be reloaded", "Таблица {} будет перезагружена"],
  "rebuild.": ["{} will be rebuilt", "Обработчик {} будет пересобран"],
  rebuildLater: ["{} will be rebuilt when you enable it", "Обработчик {} будет пересобран после включения"],
  "enable.": ["{} is enabled", "Обработчик {} включён"],
  "disable.": ["{} is disabled", "Обработчик {} выключен"],
  unknownName: ["There is no {}.", "Имя {} не найдено."],
  unknownNear: ["There is no {}. Did you mean {}?", "Имя {} не найдено. Может быть, {}?"],
  severalSchemas: ["Several schemas have {}.", "Имя {} есть в нескольких схемах. Выполните `pritok full-load` с ключом --db-schema."],
  tableDisabled: ["{} is disabled.", "Таблица {} выключена. Установите enabled в migration_tables."],
  noDatabase: ["The warehouse is not available: {}", "Хранилище недоступно: {}"],
};

/**
 * A problem's summary and remedy in Russian, by its code. The English ones come with the status.
 * @type {Record<string, [string, string] | undefined>}
 */
const PROBLEMS = {
  not_set_up: ["Pritok ещё не работал с этим хранилищем", "Посмотрите его журнал или выполните `pritok doctor`."],
  old_format: ["Схема {} имеет старый формат", "Остановите старую версию Pritok, сделайте копию схемы и выполните `pritok migrate`."],
  source_failing: ["Обмен {} завершается ошибкой", "Изменения ждут в 1С и не потеряются. Устраните причину: Pritok повторит попытку сам."],
  source_unread: ["Обмен {} никто не читает", "Запустите `pritok`. Если узел больше не нужен, выполните `pritok nodes retire`."],
  source_stale: ["Обмен {} отстаёт", "1С формирует большой пакет, или Pritok его записывает. Если это повторяется, уменьшите пакеты."],
  table_failing: ["Копирование {} из SQL Server завершается ошибкой", "Устраните причину: Pritok повторит попытку сам."],
  table_unread: ["Никто не копирует {} из SQL Server", "Запустите `pritok`."],
  table_stale: ["Копирование {} из SQL Server отстаёт", "Проход идёт долго или ждёт свободного потока. Посмотрите журнал или увеличьте sqlserver_workers."],
  handler_unrun: ["Обработчик {} не запущен", "Запустите `pritok` с его файлом в папке. Если он больше не нужен, выполните `pritok handler remove`, а для витрины `pritok mart drop`."],
  handler_waiting: ["Обработчик {} ждёт свои таблицы", "Таблица появится после первого изменения или полной выгрузки объекта. Имена проверит `pritok doctor`."],
  handler_failing: ["Обработчик {} завершается ошибкой", "Устраните причину или исправьте плагин либо запрос. Он повторит попытку сам и не пропустит ни строки."],
  handler_behind: ["Обработчик {} отстаёт", "Медленный запрос покажет `pritok plugin test`."],
  handler_disabled: ["Обработчик {} выключен и отстаёт", "Включите его. Если он больше не нужен, выполните `pritok handler remove`."],
  handler_rebuilding: ["Обработчик {} не закончил пересборку", "До её конца его таблицы могут быть неверны. Дождаться: `pritok wait`."],
  handler_after_load: ["Обработчик {} ещё не обработал загруженные строки", "Дождаться: `pritok wait`."],
  in_doubt: ["Данные {} могут быть неверны", "Pritok исправит их полной выгрузкой. Не полагайтесь на эти таблицы, пока не завершится `pritok wait`."],
  doubt_unqueued: ["Данные {} могут быть неверны, а выгрузки нет в очереди", "Выполните `pritok full-load ОБЪЕКТ`. Если объект не нужен, выполните `pritok objects forget`."],
  not_loaded: ["Первая выгрузка {} не закончена", "Дождаться её конца: `pritok wait`."],
  views_unrun: ["Представления или субконто ({}) никто не обновляет", "Запустите `pritok` с настройками `views` и `ext_dimensions` или выполните `pritok views update`."],
  ext_dimensions_behind: ["Прочитаны не все субконто регистра {}", "Пока они не прочитаны, в представлениях вместо них NULL. Если это не проходит, выполните `pritok verify`."],
  load_unrun: ["Выгрузки {} стоят в очереди, но их никто не выполняет", "Запустите `pritok`. Из cron выполняйте `pritok run --once --loads` или `pritok full-load --queued`."],
  node_was_read: ["Узел обмена {} раньше читал кто-то другой", "Если его читает другое хранилище, остановите одно из двух и заново выгрузите данные во второе. Затем выполните `pritok accept`."],
  blocked: ["Pritok ждёт сеанс с pid {}", "Зафиксируйте или отмените его транзакцию либо завершите сеанс через pg_terminate_backend."],
  repair_needed: ["В {} могут быть строки, удалённые в 1С", "Выполните `pritok full-load ОБЪЕКТ --mark-missing` и устраните то, о чём сообщит команда."],
  load_failed: ["Полная выгрузка {} завершилась ошибкой", "Устраните причину. Выгрузка из очереди повторится сама, остальные запустите заново. Отказаться от неё: `pritok full-load ОБЪЕКТ --cancel`."],
  quarantine: ["Есть записи {} в карантине", "Исправьте объекты в 1С и запишите их либо устраните причину и выполните `pritok quarantine retry`."],
  job_failing: ["Задание {} завершается ошибкой", "Устраните причину: Pritok повторит попытку сам. Если задание больше не нужно, удалите его строку в pritok_jobs."],
  mart_broken: ["Не все витрины в {} загружаются", "Исправьте файл или удалите его."],
  settings_broken: ["Изменения в {} не применены", "Исправьте файл. До этого действуют прежние настройки."],
  restart_needed: ["Изменение в {} требует перезапуска", "Перезапустите Pritok или отмените изменение."],
  plugin_broken: ["Не все плагины в {} загружаются", "Замените файл или удалите его."],
};

/**
 * The classes of objects as the Designer names them.
 * @type {Record<string, string | undefined>}
 */
const CLASSES = {
  Catalog: "Справочник",
  Document: "Документ",
  AccumulationRegister: "Регистр накопления",
  InformationRegister: "Регистр сведений",
  AccountingRegister: "Регистр бухгалтерии",
  CalculationRegister: "Регистр расчёта",
  ChartOfAccounts: "План счетов",
  ChartOfCharacteristicTypes: "План видов характеристик",
  ChartOfCalculationTypes: "План видов расчёта",
  BusinessProcess: "Бизнес-процесс",
  Task: "Задача",
  Constant: "Константа",
};

let language = localStorage.getItem("pritok-language") ?? (navigator.language.startsWith("ru") ? "ru" : "en");

/** @typedef {keyof typeof WORDS} Word */

/** @param {string} text @param {string[]} values */
function filled(text, ...values) {
  return text.replaceAll("{}", () => values.shift() ?? "");
}

/** @param {Word} word @param {string[]} values */
function say(word, ...values) {
  return filled(WORDS[word][language === "ru" ? 1 : 0], ...values);
}

/** @param {string} text @returns {text is Word} */
function isWord(text) {
  return Object.hasOwn(WORDS, text);
}

/** @param {number} count */
function amount(count) {
  return count.toLocaleString(language);
}

/** @param {number} seconds */
function duration(seconds) {
  const whole = Math.max(0, Math.floor(seconds));
  if (whole < 120) return say("seconds", `${whole}`);
  if (whole < 7200) return say("minutes", `${Math.floor(whole / 60)}`);
  if (whole < 172800) return say("hours", `${Math.floor(whole / 3600)}`);
  return say("days", `${Math.floor(whole / 86400)}`);
}

/** The time of day in the reader's zone, with the date unless it is today's. @param {string | number} moment */
function clock(moment) {
  const date = new Date(moment);
  const time = date.toLocaleTimeString("en-GB");
  return date.toDateString() === new Date().toDateString() ? time : `${date.toLocaleDateString(language === "ru" ? "ru" : "en-GB")} ${time}`;
}
