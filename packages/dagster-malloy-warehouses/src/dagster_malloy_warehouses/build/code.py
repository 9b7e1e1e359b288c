"""The code that a build runs, as it compares with a stored mark and goes into the next one."""

from msgspec import Struct
from msgspec.structs import replace

from dagster_malloy_warehouses.build.mark import VERSION, Mark
from dagster_malloy_warehouses.build.migrations import Format2Code
from dagster_malloy_warehouses.build.recipe import MAX_INPUTS, Difference, Recipe, compare


class Code(Struct, frozen=True):
    """A recipe, and the versions that readers of its table will record."""

    recipe: Recipe = Recipe()
    fingerprint: str = ""
    revision: str = ""
    format_2: Format2Code = Format2Code()
    old_fingerprint: str | None = None

    def difference(self, mark: Mark | None) -> Difference | None:
        """Return why the table with this mark is outdated, or None if it is current."""
        if mark is None:
            return Difference("something else built it", is_edit=True)
        if mark.version == 1:
            return Difference("an earlier release built it", is_edit=True)
        if mark.format_2 and mark.fingerprint:
            return self.format_2.difference(mark.fingerprint, mark.revision, mark.format_2)
        if mark.recipe is None:
            return Difference("its last build was interrupted", is_edit=True)
        return compare(mark.recipe, self.recipe)

    def is_edit_of(self, mark: Mark | None) -> bool:
        """Tell whether the rows of the table with this mark come from other logic."""
        difference = self.difference(mark)
        return bool(difference and difference.is_edit)

    def continuing(self, mark: Mark | None) -> "Code":
        """Return the code with those of the mark's versions that still hold.

        So a table's readers see no change when only the compiler or the mark's format has one.
        """
        if mark is None:
            return self
        if mark.version == 1:
            return replace(self, old_fingerprint="")
        if self.is_edit_of(mark):
            # Format 2's formula is blind to some edits, which its readers must see all the same.
            is_blind = self.old_fingerprint == mark.old_code.rstrip("+")
            return replace(self, old_fingerprint=None) if is_blind else self
        # Remember the inputs that only another run knew of, or an edit to them would be missed.
        before = mark.recipe.inputs if mark.recipe else ()
        unseen = (each for each in before if not self.recipe.version_of(each))
        inputs = (*self.recipe.inputs, *unseen)[: MAX_INPUTS + MAX_INPUTS // 2]
        return replace(
            self,
            recipe=replace(self.recipe, inputs=inputs),
            fingerprint=mark.fingerprint,
            old_fingerprint=mark.old_fingerprint,
            revision=self.revision if self.difference(mark) else mark.revision,
        )

    def stamped(self, mark: Mark) -> Mark:
        """Return the mark as that of a table which this code built."""
        return replace(
            mark,
            version=VERSION,
            recipe=self.recipe,
            fingerprint=self.fingerprint,
            old_fingerprint=self.old_fingerprint,
            revision=self.revision,
            format_2=None,
        )
