"""Composing questions at the analyst, from a job's keys and from filters and derived columns."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from msgspec.structs import asdict, replace

from covey.errors import CoveyError
from covey.privacy.accounting import calibrated, epsilon_of
from covey.tabular import spec
from covey.tabular.cells import Cells, Split
from covey.tabular.expressions import (
    NAME,
    Call,
    Expression,
    Name,
    Type,
    columns_in,
    type_of,
    written,
)
from covey.tabular.formulas.reading import Reader
from covey.tabular.headers import hint
from covey.tabular.inference import schema_of
from covey.tabular.methods.count import Count
from covey.tabular.methods.scoring import Score
from covey.tabular.methods.stats import Stats
from covey.tabular.methods.survival import which_event
from covey.tabular.methods.train import Train
from covey.tabular.models import Model
from covey.tabular.parsing import parse
from covey.tabular.pool import POOLED_FROM, Noise, Rules
from covey.tabular.preparation import Preparation, require_limits
from covey.tabular.question import AnyMethod, Proposal, Question
from covey.tabular.remarks import on_files
from covey.tabular.schema import Column, Kind, Schema, cased_among, name_key, text_key
from covey.tabular.selection import MAX_FILTERS, Selection, check_filter, column_of
from covey.tabular.sources import Sources
from covey.tabular.spec import Spec, names, texts

DELTA = 1e-9  # a tenth of 1 over 10^8 rows. It is fixed, since the number of rows is private too.


class Composer:
    """A job's table with the filters and derived columns so far. Each method leaves it as it is.

    With `is_local` the rows are those of its files, and otherwise the files only show the columns.
    `tell` gets notes for the user. Those on the table are told once, and `notes` keeps them.
    """

    def __init__(
        self, given: Spec, path: Path, is_local: bool, tell: Callable[[str], None]
    ) -> None:
        self.spec, self.path, self.is_local, self.tell = given, path, is_local, tell
        self._is_closed = False  # to columns that it does not have yet
        self.notes, self.sources = list[str](), Sources(given.data, path.parent, self.note)
        if is_local and not self.sources.paths:
            raise CoveyError(f"{path} names no `file` or `files`, so it runs only at sites")
        self._at_hand = [path for path in self.sources.paths if is_local or path.exists()]
        if not (self._at_hand or given.columns or given.data.header):
            raise CoveyError(
                f"{path} has no [columns], and none of its files is here to show them.\n"
                "  Have a site run `covey schema FILE`, and put the result in the job."
            )
        self._guesses = dict[str, Any]()  # by the files' version
        self.schema, self._guessed = self._schema_of(given, for_training=False)
        self.filters, self.derived = tuple[Expression, ...](), dict[str, Expression]()
        self._others = dict[str, Column]()  # columns that only an expression names
        self._derive(given.derive)
        if complete := given.data.complete:
            self._complete(
                [*self.schema.of_kind("number", "category")]
                if complete is True
                else names(complete)
            )
        if given.data.where is not None:
            self._where(given.data.where)

    @classmethod
    def within(
        cls, study: Proposal, title: str, data_set: str, tell: Callable[[str], None]
    ) -> "Composer":
        """The table of a study that is at real sites, with all of its rows and columns."""
        schema, rules = study.selection.schema, study.rules
        columns = {name: asdict(column) for name, column in schema.columns.items()}
        notation = {key: value for key, value in asdict(schema.notation).items() if value}
        given = {
            "data": {"name": data_set, **notation},
            "columns": columns,
            "privacy": {"secure": rules.threshold or False, "min_cell": rules.min_cell},
            "study": spec.StudyEntry(title, study.purpose, study.until, study.methods),
        }
        table = cls(spec.converted(given, Spec), Path("study"), False, tell)
        table.derived, table.filters = study.selection.derived, study.selection.where
        return table

    @property
    def data_set(self) -> str:
        return self.spec.data.name or self.path.stem

    def title_of(self, question: Question) -> str:
        title = self.spec.study.title if self.spec.study else self.path.name
        if isinstance(method := question.method, Train):
            return f"{title}: predicting {method.label}" if self.spec.study else title
        return f"{method.name} for {title}"

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.tell(text)

    def where(self, condition: str) -> "Composer":
        (new := copy.copy(self))._where(condition)
        return new

    def derive(self, columns: Mapping[str, str]) -> "Composer":
        (new := copy.copy(self))._derive(columns)
        return new

    def closed(self) -> "Composer":
        """The same table, which refuses any further column, as one of files at hand does."""
        (new := copy.copy(self))._is_closed = True
        return new

    def everything(self) -> Selection:
        """The stored columns and the rows, as a study proposes them."""
        stored = self.schema.columns | self._others
        schema = replace(self.schema, columns=stored)
        return Selection(schema, [*stored, *self.derived], self.derived, self.filters)

    def count(self) -> Question:
        if self.spec.privacy.epsilon:
            return self.stats(spec.Stats(), [])
        return Question(self._selection([], self.schema), Count())

    def stats(self, wishes: spec.Stats, columns: Sequence[str] | None = None) -> Question:
        return copy.copy(self)._stats(wishes, columns)

    def train(self, given: Spec, columns: Sequence[str] | None = None) -> Question:
        """`given` is the job's own spec, or one with another label, model or training."""
        return copy.copy(self)._train(given, columns)

    def score(self, model: Model, label: str | None, settings: spec.Train) -> Question:
        """`label` is the table's name for the model's label, if that is another."""
        return copy.copy(self)._score(model, label, settings)

    def asked(self, compose: Callable[[Reader], AnyMethod]) -> Question:
        """The question with the method that `compose` makes, on the columns that it reads."""
        table = copy.copy(self)
        method = compose(reader := Reader(table._term, table._is_site))
        table.derived = {name: x for name, x in reader.columns.items() if x != Name(name)}
        return Question(table._selection([*reader.columns], table.schema), method)

    def _schema_of(self, given: Spec, for_training: bool) -> tuple[Schema, list[str]]:
        earlier = self._guesses.setdefault(repr(self.sources.version), {})
        return schema_of(given, self._at_hand, for_training, earlier)

    def _term(self, text: str) -> tuple[str | None, Expression, Type]:
        """A column or an expression in a formula, with its name if it has one."""
        expression = self._parsed(text, "the term", column_of)
        is_name = re.fullmatch(rf"{NAME}|`[^`]+`", text)
        name = self._named(text.strip("`")) if is_name else None
        return name, expression, type_of(expression, self.schema.columns | self._others)

    def _is_site(self, name: str) -> bool:
        """Whether a name stands for each row's site, as `site` does unless a column has it."""
        taken = map(name_key, [*self.schema.columns, *self.derived])
        sites = "site", name_key(self.spec.data.client or "site")
        return name_key(name) in sites and name_key(name) not in taken

    def _stats(self, wishes: spec.Stats, columns: Sequence[str] | None) -> Question:
        schema, needed = self.schema, list[str]()
        for note in self._guessed * (columns is None):
            self.note(note)
        if distinct := [self._named(name, "text") for name in names(wishes.distinct)]:
            wishes, needed = replace(wishes, distinct=distinct), list(distinct)
        if curve := wishes.survival:
            curve = replace(
                curve, time=self._named(curve.time, "number"), event=self._named(curve.event)
            )
            wishes, schema = replace(wishes, survival=curve), self._with_events(curve)
            needed += [curve.time, curve.event]
        chosen = [*schema.columns, *self.derived] if columns is None else map(self._named, columns)
        selection = self._selection(list(dict.fromkeys([*chosen, *needed])), schema)
        if self.spec.privacy.epsilon:
            require_limits(selection.kinds)
        return Question(selection, Stats(wishes))

    def _train(self, given: Spec, columns: Sequence[str] | None) -> Question:
        if not given.data.label:
            raise CoveyError(f"{self.path}: to train, name the `label` column under [data]")
        label, positive = self._named(given.data.label), texts(given.data.positive)
        is_derived = label in self.derived
        stored = replace(given, data=replace(given.data, label=None if is_derived else label))
        schema, notes = self._schema_of(stored, for_training=True)
        schema = replace(schema, columns={self._named(n): c for n, c in schema.columns.items()})
        for note in notes if columns is None else (x for x in notes if x.startswith("the label")):
            self.note(note)
        if columns is None:
            chosen = self._apart_from(label, [*schema.columns, *self.derived])
        else:
            chosen = list(map(self._named, columns))
        if given.train.group and self._is_site(given.train.group):
            raise CoveyError('to keep each site on one side, set folds = "sites", and no `group`')
        group = given.train.group and self._named(given.train.group)
        if group in (label, *self.derived):
            raise CoveyError("`group` must be a stored column, such as a patient's number")
        chosen = [name for name in chosen if name != group]
        table = self._with_derived_label(label, given.model, positive) if is_derived else self
        usable = table._selection([*dict.fromkeys([*chosen, label])], schema).of_kind(
            "number", "category"
        )
        if unusable := [name for name in chosen if name not in usable] * (columns is not None):
            raise CoveyError(f"`{unusable[0]}` is no number or category, so no model can use it")
        names = sorted(usable, key=name_key)
        selection = replace(
            table._selection([*names, *filter(None, [group])], schema), columns=names
        )
        settings, has_noise = given.train, bool(given.privacy.epsilon)
        split = Split(settings.held_out * (not settings.folds), settings.seed or 0, "rows", group)
        if has_noise:
            require_limits(selection.kinds, but=label if positive else "")
        scores: Any = "exact" if not has_noise else "both" if self.is_local else "noisy"
        return Question(selection, Train(label, positive, given.model, settings, split, scores))

    def _score(self, model: Model, label: str | None, settings: spec.Train) -> Question:
        old = model.preparation
        own = set(map(name_key, old.derived))
        self.derived = {n: x for n, x in self.derived.items() if name_key(n) not in own}
        for name, expression in old.derived.items():
            self.derived[name] = self._parsed(written(expression), f"`{name}` =", column_of)
        names = {
            n: self._named(label if label and n == old.label else n) for n in old.schema.columns
        }
        if len({*names.values()}) < len(names):
            raise CoveyError(f"`{label}` is an input of the model, so it cannot be its label")
        columns, stored = dict(self.schema.columns), self._others | self.schema.columns
        for name, wanted in zip(names.values(), old.schema.columns.values(), strict=True):
            found = column_of(self.derived.get(name) or Name(name), stored)
            if wanted.kind == "number" != found.kind:
                raise CoveyError(f'the model needs `{name}` as a "number". Say so in [columns].')
            if wanted.kind == "category" != found.kind and name in self.derived:
                self.derived[name] = Call("category", (self.derived[name],))
            elif wanted.kind == "category" and name not in self.derived:
                columns[name] = Column("category", wanted.categories, missing=found.missing)
        selection = self._selection([*names.values()], replace(self.schema, columns=columns))
        kinds = {names[name]: column for name, column in old.schema.columns.items()}
        if self.spec.privacy.epsilon and not old.classes:
            require_limits({names[old.label]: (column := selection.kinds[names[old.label]])})
            kinds[names[old.label]] = column
        scales = {names[name]: scale for name, scale in old.scales.items()}
        fills = {names[name]: text for name, text in old.fills.items()}
        about = replace(old.schema, columns=kinds), names[old.label], scales
        preparation = Preparation(*about, old.classes, old.positive, fills)
        weights = safetensors.numpy.save(
            {n: np.array(x, order="C") for n, x in model.params.items()}
        )
        return Question(
            selection, Score(preparation, weights, settings.threshold, settings.by_client)
        )

    def cells_for(self, question: Question) -> dict[str, Cells]:
        """Each site's rows, from the files at hand."""
        sites = self.sources.sites(question.selection.schema)
        for note in on_files(sites, question, self.schema):
            self.note(note)
        return sites

    def rules(self, sites: int, is_real: bool) -> Rules:
        """The rules for so many sites. Files at hand that hide nothing need no masks either."""
        privacy = self.spec.privacy
        is_usual = privacy.secure is None and (is_real or privacy.min_cell > 1)
        if not (privacy.secure or (is_usual and sites >= POOLED_FROM)):
            return Rules(0, privacy.min_cell)
        threshold = (
            privacy.secure if type(privacy.secure) is int else min(max(sites, 2), POOLED_FROM)
        )
        if sites < threshold:
            raise CoveyError(
                f"`secure` needs {threshold} sites, and there are {sites}. Leave it out."
            )
        return Rules(threshold, privacy.min_cell)

    def placed(self, question: Question, rules: Rules) -> Question:
        """`question` under these rules, with its noise, and the defaults that depend on masks."""
        method, privacy = question.method, self.spec.privacy
        by_client = not (rules.threshold or privacy.epsilon)
        if isinstance(method, Train) and method.settings.by_client is None:
            method = replace(method, settings=replace(method.settings, by_client=by_client))
        if isinstance(method, Score) and method.by_client is None:
            method = replace(method, by_client=by_client)
        if privacy.epsilon:
            rounds, delta = method.most_rounds(has_noise=True), privacy.delta or DELTA

            def epsilon_at(multiplier: float) -> float:
                each = method.charges(multiplier)
                every = [c._replace(times=c.times * rounds) for c in each]
                return epsilon_of([*every, *method.last_charges(multiplier)], delta)

            multiplier = calibrated(epsilon_at, privacy.epsilon * (1 - 1e-9))
            rules = replace(rules, noise=Noise(multiplier, privacy.epsilon, delta))
        return Question(question.selection, method, rules)

    def _where(self, condition: str) -> None:
        if len(self.filters) >= MAX_FILTERS:
            raise CoveyError(f"there may be at most {MAX_FILTERS} filters. Join some with `and`.")
        self.filters = *self.filters, self._parsed(condition, "the filter", check_filter)

    def _complete(self, columns: Sequence[str]) -> None:
        expressions = (
            self.derived.get(name := self._named(each)) or Name(name) for each in columns
        )
        if gaps := tuple(Call("missing", (each,)) for each in expressions):
            condition = Call("not", (Call("or", gaps) if len(gaps) > 1 else gaps[0],))
            self.filters = *self.filters, condition

    def _derive(self, columns: Mapping[str, str]) -> None:
        for name, text in columns.items():
            expression = self._parsed(text, f"`{name}` =", column_of)
            if name_key(name) in map(
                name_key, [*self.schema.columns, *self._others, *self.derived]
            ):
                raise CoveyError(f"there is a column `{name}` already. Derive one of another name.")
            self.derived = self.derived | {name: expression}

    def _parsed(
        self, text: str, what: str, check: Callable[[Expression, dict[str, Column]], object]
    ) -> Expression:
        """Parse and check. A column that the job does not list takes the first kind that fits."""
        before, faults = self._others, []

        def column(name: str) -> Expression:
            return self.derived.get(found := self._named(name)) or Name(found)

        try:
            expression = parse(text, column)
            for kind in ("number", "category", "date"):
                self._others = dict.fromkeys(self._others, Column(kind)) | before
                try:
                    check(expression, self.schema.columns | self._others)
                    return expression
                except CoveyError as error:
                    faults.append(error)
            raise faults[0]
        except CoveyError as error:
            raise CoveyError(f"cannot use {what} {text!r:.200}: {error}") from None

    def _named(self, name: str, kind: Kind | None = None) -> str:
        """The table's own spelling of a column's name. Only real sites may have others."""
        stored = self.schema.columns | self._others
        spellings = {name_key(each): each for each in [*stored, *self.derived]}
        if (found := spellings.get(name_key(name))) is None:
            if name_key(name) == name_key(self.spec.data.client or ""):
                raise CoveyError(f"`{name}` names the sites, so it can only be a term or a group")
            if name.lower() in ("none", "null", "na", "nan"):
                raise CoveyError(f"there is no column `{name}`. Test for no value with missing(x).")
            advice = hint(name, spellings.values())
            if self.is_local:
                raise CoveyError(f"there is no column `{name}`. {advice}")
            if self._is_closed:
                raise CoveyError(f"`{name}` is not under [columns]. {advice}")
            self.note(
                f"`{name}` is not among the listed columns, so it is read as a number unless a "
                f"filter compares it with a text. {advice}"
            )
            self._others = self._others | {name: Column(kind or "number")}
            return name
        column = column_of(self.derived.get(found) or Name(found), stored)
        if kind and column.kind != kind and (kind, column.kind) != ("text", "date"):
            raise CoveyError(f'`{name}` must be "{kind}" for that. Say so in [columns].')
        return found

    def _selection(self, columns: list[str], schema: Schema) -> Selection:
        """These columns, and the stored ones that they need. Only a date in use is parsed."""
        derived = {name: self.derived[name] for name in columns if name in self.derived}
        used = {name for each in (*derived.values(), *self.filters) for name in columns_in(each)}
        stored, needed = self._others | schema.columns, used.union(columns)
        for name in used & self.schema.of_kind("number").keys():
            if stored[name].kind == "category":  # a label or an event, and still a number here
                stored[name] = self.schema.columns[name]
                derived |= {name: Call("category", (Name(name),))} if name in columns else {}
        read = {
            name: Column("text", missing=c.missing) if c.kind == "date" and name not in used else c
            for name, c in stored.items()
            if name in needed
        }
        (found := Selection(replace(schema, columns=read), columns, derived, self.filters)).check()
        return found

    def _apart_from(self, label: str, columns: list[str]) -> list[str]:
        """The columns but those that come from the same stored ones as the label."""

        def sources(name: str) -> set[str]:
            return set(columns_in(self.derived.get(name) or Name(name)))

        related = [name for name in columns if name != label and sources(name) & sources(label)]
        for name in related:
            self.note(f"`{name}` would give the label `{label}` away, so no model uses it")
        return [name for name in columns if name not in related]

    def _with_derived_label(
        self, label: str, model: spec.ModelEntry, positive: list[str]
    ) -> "Composer":
        """With the label as a category, if the model is to tell its classes."""
        expression, new = self.derived[label], copy.copy(self)
        kind = type_of(expression, self.schema.columns | self._others)
        if kind == "date" or (model.has_classes is False and (positive or kind == "category")):
            what = model.objective or model.kind
            raise CoveyError(f"the label `{label}` is a {kind}, which no {what} model predicts")
        has_classes = (
            positive or model.has_classes or (model.has_classes, kind) == (None, "condition")
        )
        if has_classes and kind != "category":
            new.derived = self.derived | {label: Call("category", (expression,))}
        return new

    def _with_events(self, wish: spec.SurvivalEntry) -> Schema:
        """The schema with the event column's `positive` values among its listed categories."""
        schema, positive = self.schema, texts(wish.positive)
        column = column_of(
            self.derived.get(wish.event) or Name(wish.event), self._others | schema.columns
        )
        if not positive:
            low, high = column.range or (0, 1)
            if column.kind != "number" or (schema.clip and (low < 0 or high > 1)):
                raise CoveyError(which_event(wish.event))
            return schema
        if wish.event in self.derived:
            raise CoveyError(
                f"`{wish.event}` is derived, so make it a condition, with no `positive`"
            )
        listed = [*positive, *(column.categories or ())]
        cased = cased_among(positive) | cased_among(column.categories)
        spellings = {text_key(text, cased): text for text in listed}
        if len(spellings) > len(column.categories or ()):
            known = list(dict.fromkeys([*(column.categories or ()), *spellings.values()]))
            column = Column("category", known, missing=column.missing)
        return replace(schema, columns=schema.columns | {wish.event: column})
