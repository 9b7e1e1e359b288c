// The `#@ preaggregate` lines of a file. `malloy_core.project.rollups` makes rollups of them.
import type { Token } from "antlr4ts";
import { getAnnotationText, grammar as g, idToStr } from "./internals.ts";
import { routeOf, tagsOf } from "./notes.ts";
import type { Problem } from "./problems.ts";
import { extensionsOf, isNote, notesOn, placeOf, rulesIn, spanOf } from "./tree.ts";

const MEANT = /^##?\|?\s*@(\s*-?preaggregate\b|([^"']|"[^"]*"|'[^']*')*\s-?preaggregate\b)/i;

export class Preaggregates {
  private readonly claimed = new Set<number>();

  /** The place of each line that `of` reads is added to `spans`. */
  constructor(private readonly spans: object[]) {}

  /** Each line on the measures that a source itself declares, in order. */
  of(source: g.SqExprContext) {
    const lists = extensionsOf(source).flatMap(rulesIn).flatMap(rulesIn)
      .filter((each) => each instanceof g.DefMeasuresContext);
    return lists.flatMap((list) =>
      list.defList().fieldDef().flatMap((field) =>
        [...notesOn(list), ...notesOn(field)].flatMap((note) => {
          const text = getAnnotationText(note);
          if (routeOf(text) !== "@" || !MEANT.test(text)) return [];
          this.claimed.add(note.start.tokenIndex);
          this.spans.push(spanOf(note));
          const measure = idToStr(field.fieldNameDef().id());
          return [{ measure, line: note.start.line, ...tagsOf([text], "@") }];
        })
      )
    );
  }

  /** A problem for each line that `of` has not read. */
  strays(tokens: Token[]): Problem[] {
    const message = 'Write this tag as #@ preaggregate grain="…", directly above a measure of a ' +
      "named source. Anywhere else it would have no effect.";
    return tokens
      .filter((each) => isNote(each) && MEANT.test(each.text!))
      .filter((each) => !this.claimed.has(each.tokenIndex))
      .map((each) => ({ message, ...placeOf(each) }));
  }
}
