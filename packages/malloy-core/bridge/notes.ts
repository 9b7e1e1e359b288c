// Annotations, as plain values.
import { parseAnnotation, type Tag } from "@malloydata/malloy-tag";
import { parsePrefix } from "./internals.ts";

export type TagValue = string | boolean | TagValue[] | { [name: string]: TagValue };

/** Malloy ignores a note whose prefix is followed by a no-break space, as pasted text may be. */
const withPlainSpace = (note: string) => note.replace(/^(\S*)[^\S\r\n\t]/, "$1 ");

export function routeOf(note: string): string | undefined {
  const { route, malformation } = parsePrefix(withPlainSpace(note));
  return malformation ? undefined : route;
}

export function contentOf(note: string): string {
  return note.slice(parsePrefix(withPlainSpace(note)).contentIndex);
}

/** The `#"` and `#(doc)` lines among the notes. */
export function docOf(notes: string[]): string {
  const lines = notes.filter((note) => ['"', "doc"].includes(routeOf(note) ?? ""));
  return lines.map((note) => contentOf(note).trimEnd()).join("\n").trim();
}

/** The tags on one route. Malloy drops a line that does not parse; `errors` has its reasons. */
export function tagsOf(notes: string[], route: string) {
  const lines = notes.filter((note) => routeOf(note) === route).map(withPlainSpace);
  if (lines.length === 0) return { tags: {} as Record<string, TagValue | null>, errors: [] };
  const { tag, log } = parseAnnotation(lines);
  const tags: Record<string, TagValue | null> = propertiesOf(tag);
  // For us, `-full_refresh` removes a default and `full_refresh=false` sets a value.
  for (const [name, value] of Object.entries(tag.properties ?? {})) {
    if (value.deleted && route === "dagster") tags[name] = null;
  }
  return { tags, errors: log.map((error) => error.message) };
}

const withoutTexts = (note: string) => contentOf(note).replace(/"(\\.|[^"])*"|'[^']*'/g, '""');

const GUARDS =
  /^(unique|not_null|accepted_values|between|references|assert(_empty)?|freshness|columns|grants)\b/;

/** Each check or grant that a note sets again, and the note's position. The last alone counts. */
export function repeatedGuards(notes: string[]): [string, number][] {
  const seen = new Set<string>();
  const repeated: [string, number][] = [];
  notes.forEach((note, index) => {
    if (routeOf(note) !== "dagster") return;
    const above: string[] = [];
    const parts = withoutTexts(note).matchAll(/((?:`[^`]*`|[^\s=:{}[\],`])+)\s*([=:]?\s*\{|=)?|\}/g);
    for (const [part, name, sign] of parts) {
      if (part === "}") above.pop();
      if (!sign) continue;
      const written = [...above, name.replaceAll("`", "")].join(".");
      const path = written.startsWith("grants") ? written.toLowerCase() : written;
      if (sign.endsWith("{")) above.push(name);
      if (sign === "{" || !GUARDS.test(path)) continue; // `name { … }` adds to what is there.
      const isSet = [...seen].some((each) => `${each}.`.startsWith(`${path}.`));
      if (isSet) repeated.push([path, index]);
      seen.add(path);
    }
  });
  return repeated;
}

/** What the tag parser would not hand back as written: `007`, `1.10`, `@2024-01-01` or `$name`. */
export function alteredValues(note: string): string[] {
  return [...withoutTexts(note).matchAll(/[=\[,]\s*(\$[^\s,\]}]*|@\d[^\s,\]}]*|-?[\d.][\w.+-]*)/g)]
    .map(([, value]) => value)
    .filter((value) => /^[$@]/.test(value) || ![value, "NaN"].includes(String(Number(value))))
    .map((value) => `${value} would not be read as it is written`);
}

function propertiesOf(tag: Tag): Record<string, TagValue> {
  return Object.fromEntries(
    Object.entries(tag.properties ?? {}).map(([name, value]) => [name, valueOf(value)]),
  );
}

function valueOf(tag: Tag): TagValue {
  if (tag.deleted) return false;
  const value = Array.isArray(tag.eq)
    ? tag.eq.map(valueOf)
    : typeof tag.eq === "boolean"
    ? tag.eq
    : tag.text();
  if (!tag.hasProperties()) return value ?? true;
  return value === undefined ? propertiesOf(tag) : { "=": value, ...propertiesOf(tag) };
}
