// What a file defines and what each definition refers to, from the parse tree alone.
import type { Token } from "antlr4ts";
import {
  getAnnotationText,
  getPlainString,
  grammar as g,
  idToStr,
  parseTree,
  tokenize,
} from "./internals.ts";
import { alteredValues, contentOf, docOf, repeatedGuards, routeOf, tagsOf } from "./notes.ts";
import { Preaggregates } from "./preaggregates.ts";
import { type Problem, problemOf } from "./problems.ts";
import {
  baseOf,
  hasArrow,
  headOf,
  isNote,
  keysOf,
  type Node,
  type Note,
  notesOn,
  placeOf,
  rulesIn,
  spanOf,
  unwrap,
  usesIn,
  viewsOf,
} from "./tree.ts";

const MAX_NESTING = 100;
const MEANT_FOR_DAGSTER = /^##?\|?\s*[(\[<{]\s*dagster\b/i;

class Outliner {
  readonly problems: Problem[] = [];
  readonly definitions: object[] = [];
  readonly imports: object[] = [];
  readonly flags: string[] = [];
  readonly fileNotes: Note[] = [];
  /** Python refuses those that are a misspelling of `dagster`. */
  readonly otherRoutes: object[] = [];
  /** Where the `#(dagster)`, `#@ persist` and `#@ preaggregate` notes are. */
  readonly ownNotes: object[] = [];
  exports: string[] | undefined;
  private readonly claimed = new Set<number>();
  private readonly preaggregates = new Preaggregates(this.ownNotes);

  constructor(private readonly tokens: Token[]) {}

  statement(node: Node) {
    if (node instanceof g.DefineSourceStatementContext) {
      for (const item of node.sourcePropertyList().sourceDefinition()) {
        const source = item.sqExplore().sqExpr();
        const defined = this.define("source", node, item, item.sourceNameDef().id(), source);
        const preaggregates = this.preaggregates.of(source);
        const has_parameters = item.sourceParameters() !== undefined;
        Object.assign(defined, keysOf(source), { preaggregates, has_parameters });
        for (const [view, notes] of viewsOf(source)) this.view(item, view, notes);
      }
    } else if (node instanceof g.Use_top_level_query_defsContext) {
      const list = node.topLevelQueryDefs();
      for (const item of list.topLevelQueryDef()) {
        const defined = this.define("query", list, item, item.queryName().id(), item.sqExpr());
        Object.assign(defined, { joins_one: keysOf(item.sqExpr()).joins_one });
      }
    } else if (node instanceof g.RunStatementContext) {
      const item = node.topLevelAnonQueryDef();
      this.define("run", node, item, undefined, item.sqExpr());
    } else if (node instanceof g.DefineUserTypeStatementContext) {
      for (const item of node.userTypePropertyList().userTypeDefinition()) {
        this.define("type", node, item, item.userTypeNameDef().id());
      }
    } else if (node instanceof g.DefineGivenStatementContext) {
      for (const item of node.givenDefList().givenDef()) {
        Object.assign(this.define("given", node, item, item.givenNameDef().id()), {
          given_type: item.givenType().text.toLowerCase(),
          inline: item.givenModifier() !== undefined,
        });
      }
    } else if (node instanceof g.ImportStatementContext) {
      const names = node.importSelect()?.importItem().map((item) => item.id().map(idToStr));
      this.imports.push({
        url: getPlainString(node.importURL())[0],
        line: node.start.line,
        offset: node.start.startIndex,
        names: names?.map(([local, remote]) => [local, remote ?? local]),
      });
    } else if (node instanceof g.ExportStatementContext) {
      (this.exports ??= []).push(...node.exportItem().map((item) => idToStr(item.id())));
    } else if (node instanceof g.DocAnnotationsContext) {
      for (const note of node.docAnnotation()) {
        const text = getAnnotationText(note);
        if (routeOf(text) === "!") this.flags.push(contentOf(text).trim().replaceAll("\n", " "));
        else this.fileNotes.push(note);
      }
    }
  }

  private define(kind: string, list: Node, item: Node, id?: g.IdContext, value?: g.SqExprContext) {
    const keyword = list.children![1].payload as Token;
    const head = value && headOf(value);
    const isAsset = kind === "source" || kind === "query";
    const definition = {
      kind,
      name: id ? idToStr(id) : "",
      ...placeOf(id?.start ?? keyword),
      head: [list.start.startIndex, keyword.stopIndex + 1],
      body: spanOf(item),
      rows: value && spanOf(kind === "source" ? baseOf(value) : value),
      tokens: this.textOf(list.start, keyword) + this.textOf(item.start, item.stop!),
      bare: value && unwrap(value) instanceof g.SQIDContext,
      extends: kind === "source" && value && !hasArrow(value),
      ...usesIn(item, head),
      ...(isAsset ? this.read([...notesOn(list), ...notesOn(item)]) : {}),
    };
    this.definitions.push(definition);
    return definition;
  }

  private view(source: g.SourceDefinitionContext, view: g.ExploreQueryDefContext, notes: Note[]) {
    const [id, owner] = [view.exploreQueryNameDef().id(), source.sourceNameDef().id()];
    const read = this.read(notes);
    if (!read.dashboard && !read.marked_check && Object.keys(read.tags).length === 0) return;
    const start = { name: idToStr(owner), ...placeOf(id.start), span: spanOf(owner), starts: true };
    this.definitions.push({
      kind: "view",
      name: idToStr(id),
      ...placeOf(id.start),
      head: [0, 0],
      body: spanOf(view),
      // A dashboard's rendering tags change what it shows.
      tokens: [id.text, ...this.notesIn(source).filter((text) => routeOf(text) === "")].join(" "),
      references: [start],
      ...read,
    });
  }

  /** What the notes on a definition, or on the file, mean to us. */
  read(notes: Note[]) {
    const texts = notes.map(getAnnotationText);
    notes.forEach((note, index) => {
      const [text, route] = [texts[index], routeOf(texts[index])];
      if (route !== "dagster" && !(route === "@" && /\bpersist\b/.test(text))) return;
      this.claimed.add(note.start.tokenIndex);
      this.ownNotes.push(spanOf(note));
      for (const error of [...tagsOf([text], route).errors, ...alteredValues(text)]) {
        const message = `This tag does not parse: ${error}. ` +
          'Quote a value that is not a plain word, as in schema="my.schema".';
        this.problems.push({ message, ...placeOf(note.start) });
      }
    });
    for (const [name, index] of repeatedGuards(texts)) {
      const message = `"${name}" is given twice, and only the last would count. ` +
        "Give it once, with all its values, as in not_null=[a, b].";
      this.problems.push({ message, ...placeOf(notes[index].start) });
    }
    const persist = tagsOf(texts, "@").tags;
    return {
      doc: docOf(texts),
      tags: tagsOf(texts, "dagster").tags,
      tag_line: notes.find((_, index) => routeOf(texts[index]) === "dagster")?.start.line,
      dashboard: Boolean(tagsOf(texts, "").tags.dashboard),
      // `@check` is not valid tag syntax, so only its text can be matched.
      marked_check: texts.some((text) => /^#\s+@check\b/i.test(text)),
      persist: persist.persist && persist.persist !== "false" ? persist : undefined,
      unpersist: persist.persist === false || persist.persist === "false",
    };
  }

  /** Report each `#(dagster)` line that nothing has read. */
  reportStrayTags() {
    this.problems.push(...this.preaggregates.strays(this.tokens));
    for (const token of this.tokens) {
      const text = token.text ?? "";
      if (!isNote(token) || this.claimed.has(token.tokenIndex)) continue;
      if (/^#\s*@(-?persist)\b/i.test(text)) {
        this.problems.push({ message: 'Write this tag as "#@ persist".', ...placeOf(token) });
      }
      if (!MEANT_FOR_DAGSTER.test(text)) {
        const route = text.match(/^##?\|?(?:\s*[(\[<{]\s*)?(\w+)/)?.[1];
        if (route) this.otherRoutes.push({ route, ...placeOf(token) });
        continue;
      }
      const message = routeOf(text) === "dagster"
        ? "This tag would have no effect here. Put #(dagster) directly above a source, a query " +
          "or a source's view, and ##(dagster) between a file's statements."
        : "Write this tag as #(dagster), in lower case and followed by a space.";
      this.problems.push({ message, ...placeOf(token) });
    }
  }

  private notesIn({ start, stop }: Node): string[] {
    const notes = this.tokens.slice(start.tokenIndex, stop!.tokenIndex + 1).filter(isNote);
    return notes.map((note) => note.text!.trim());
  }

  /** The text without its comments, annotations and layout, which cannot change any row. */
  private textOf(first: Token, last: Token): string {
    const tokens = this.tokens.slice(first.tokenIndex, last.tokenIndex + 1);
    const code = tokens.filter((token) => token.channel === 0 && !isNote(token));
    return code.map((token) => token.text).join(" ");
  }
}

function tooDeep(tokens: Token[]): Token | undefined {
  const { OPAREN, OCURLY, OBRACK, OPEN_CODE, CPAREN, CCURLY, CBRACK } = g.MalloyParser;
  let depth = 0;
  return tokens.find(({ type }) => {
    if (type === OPAREN || type === OCURLY || type === OBRACK || type === OPEN_CODE) depth++;
    else if (type === CPAREN || type === CCURLY || type === CBRACK) depth--;
    return depth > MAX_NESTING;
  });
}

/** Adds the word at a syntax error, if it is written like a keyword, and the real keywords. */
function withKeyword(problem: Problem, tokens: Token[]) {
  const { IDENTIFIER, COLON, VOCABULARY } = g.MalloyParser;
  const word = tokens.find((token, index) =>
    token.type === IDENTIFIER && token.line === problem.line &&
    tokens[index + 1].type === COLON && tokens[index + 1].charPositionInLine + 1 >= problem.column!
  );
  if (!word) return problem;
  const keywords = Array.from(
    { length: VOCABULARY.maxTokenType + 1 },
    (_, type) => `${VOCABULARY.getSymbolicName(type)?.toLowerCase()}:`,
  ).filter((keyword) => tokenize(keyword)[0].text === keyword);
  return { ...problem, ...placeOf(word), keyword: `${word.text}:`, keywords };
}

/** SQL's comments, texts and quoted names, if they are closed. */
const CLOSED = /--.*\n|\/\*[^]*?\*\/|'[^']*'|"[^"]*"/g;

/** The `%{` or `"""` before a syntax error, if that cut a text, name or comment of a SQL block. */
function withDelimiter(problem: Problem, tokens: Token[]) {
  const { SQL_BEGIN, OPEN_CODE, SQL_END } = g.MalloyParser;
  const before = tokens.filter((token) =>
    (token.line - problem.line! || token.charPositionInLine + 1 - problem.column!) < 0
  );
  let sql = "";
  for (const token of before.slice(before.findLastIndex(({ type }) => type === SQL_BEGIN))) {
    const isEnd = token.type === SQL_END && token === before.at(-1);
    if (token.type !== OPEN_CODE && !isEnd) continue;
    const delimiter = isEnd ? '"""' : "%{";
    sql += token.text!.slice(0, -delimiter.length);
    if (/['"]|--|\/\*/.test(sql.replace(CLOSED, ""))) return { ...problem, delimiter };
  }
}

export function outline(code: string) {
  const tokens = tokenize(code);
  const deep = tooDeep(tokens);
  if (deep) {
    const message = `Brackets nest more than ${MAX_NESTING} deep. Close them, or name the parts.`;
    return { problems: [{ message, ...placeOf(deep) }] };
  }
  const { root, errors } = parseTree(code);
  // The parser guesses its way past a fault, so the errors after the first are mostly false.
  if (errors.length > 0) {
    const problem = problemOf(errors[0]);
    return { problems: [withDelimiter(problem, tokens) ?? withKeyword(problem, tokens)] };
  }

  const outliner = new Outliner(tokens);
  for (const statement of rulesIn(root)) outliner.statement(rulesIn(statement)[0]);
  const file = outliner.read(outliner.fileNotes);
  outliner.reportStrayTags();
  const { problems, definitions, imports, exports, flags, otherRoutes } = outliner;
  const notes = { other_routes: otherRoutes, own_notes: outliner.ownNotes };
  return { problems, definitions, imports, exports, flags, ...notes, ...file };
}
