// What Python calls. Requests and replies are JSON text.
import "./corrections/bound-arguments.ts";
import "./corrections/exact-nests.ts";
import "./corrections/index-weights.ts";
import "./corrections/join-types.ts";
import "./corrections/joined-count.ts";
import "./corrections/joined-wildcard.ts";
import "./corrections/multiline-text.ts";
import "./corrections/negated-filters.ts";
import "./corrections/negative-numbers.ts";
import "./corrections/nest-order.ts";
import "./corrections/nested-index.ts";
import "./corrections/nested-joins.ts";
import "./corrections/null-order.ts";
import "./corrections/parentheses.ts";
import "./corrections/refined-order.ts";
import "./corrections/row-keys.ts";
import "./corrections/sql-block-endings.ts";
import "./corrections/steady-keys.ts";
import "./corrections/string-agg.ts";
import "./corrections/string-functions.ts";
import "./corrections/time-filters.ts";
import "./corrections/unknown-aggregates.ts";
import "./corrections/unmatched-rows.ts";
import "./corrections/window-defaults.ts";
import "./dialects/register.ts";
import "./levels/boolean-measures.ts";
import "./levels/empty-totals.ts";
import "./levels/group-sets.ts";
import "./levels/having.ts";
import "./levels/nest-rows.ts";
import "./levels/result-fields.ts";
import "./numbers/parameters.ts";
import "./numbers/stages.ts";
import type { Column } from "./columns.ts";
import { macroSites } from "./macros.ts";
import { outline } from "./outline.ts";
import { prune, shape } from "./partial.ts";
import { suspend, withAmendments } from "./patches.ts";
import { problemOf } from "./problems.ts";
import { expressionStart } from "./questions.ts";
import { Translator } from "./translator.ts";
import { typeOf, wordOf } from "./vocabulary.ts";

// ANTLR spreads a token's characters into one call, so a long text overflows the stack too.
const TOO_DEEP = "This nests or chains too deeply to compile, or has a text or SQL block of more " +
  "than 100,000 characters. Split it into named parts.";

const translators = new Map<number, Translator>();

function dispatch(method: string, args: unknown[]): unknown {
  if (method === "outline") return outline(args[0] as string);
  if (method === "expressionStart") return expressionStart(args[0] as string);
  if (method === "macroSites") return macroSites(args[0] as string);
  if (method === "shape") return shape(args[0] as string);
  if (method === "prune") return prune(args[0] as string, args[1] as [number, number][]);
  if (method === "wordOf") return wordOf(args[0] as string);
  if (method === "typeOf") return typeOf(args[0] as string, args[1] as Column);
  if (method === "suspend") return suspend(args[0] as string | null);
  const id = args.shift() as number;
  if (method === "close") return { closed: translators.delete(id) };
  if (!translators.has(id)) translators.set(id, new Translator());
  const translator = translators.get(id)!;
  const amending = args.shift() as boolean;
  const work = () => Reflect.apply(Reflect.get(translator, method), translator, args) as object;
  return withAmendments(amending, work);
}

/** Python refuses half a surrogate pair, which an escape in a Malloy string can make. */
function toJSON(reply: unknown): string {
  return JSON.stringify(reply).replace(/(?<!\\)((?:\\\\)*)\\ud[89a-f]../g, "$1\ufffd");
}

export function call(request: string): string {
  const [method, ...args] = JSON.parse(request);
  try {
    return toJSON(dispatch(method, args));
  } catch (thrown) {
    const error = thrown as Error;
    const tooDeep = error instanceof RangeError && /call stack/.test(error.message);
    const problem = tooDeep
      ? { message: TOO_DEEP }
      : { ...problemOf(error), message: error.message };
    return toJSON({ problems: [problem] });
  }
}
