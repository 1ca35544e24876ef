"""The features' annotation table, display names and gene sets."""

import gzip
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from rankpick.config.settings import AnnotationSpec
from rankpick.exceptions import InputError
from rankpick.io.formats import hash_file, open_input, read_frame
from rankpick.io.labels import (
    LabelMatcher,
    choose_id_column,
    find_name,
    format_unmatched,
    normalize_case,
    require_name,
    split_identifiers,
    split_terms,
)
from rankpick.io.numerals import is_missing_text
from rankpick.utils.text import suggest_name

type _SetSource = str | pd.DataFrame | Mapping[str, list[str]]

# Column names without their punctuation, best first.
_NAME_COLUMNS = (
    *("name", "symbol", "genesymbol", "genesymbols", "hgncsymbol", "mgisymbol", "genename", "externalgenename"),
    *("featurename", "preferredname", "genenamesprimary", "genenames", "gene", "label", "proteinname"),
    *("proteinnames", "product", "description", "genedescription"),
)
_TAXONOMIC_RANKS = ("species", "genus", "family", "order", "class", "phylum", "kingdom", "domain")
_LINEAGE_COLUMNS = ("taxonomy", "taxon", "lineage")
_ID_COLUMNS = ("id", "feature", "feature id", "gene_id", "geneid", "gene stable id", "entry", "#query")
_LIKELY_COLUMNS = (*_ID_COLUMNS, *_NAME_COLUMNS, *_TAXONOMIC_RANKS, *_LINEAGE_COLUMNS)
_MAX_NAME_LENGTH = 60
_SET_COLUMNS = (
    *("set", "geneset", "setname", "gsname", "termname", "gotermname", "pathwayname", "pathway", "term"),
    *("geneontologygo", "goterm", "goterms", "go", "goid", "gotermaccession", "category", "source"),
)
_ACCESSION = re.compile(r"[A-Za-z][\w:-]*\d{4}")
_GAF_COLUMN_COUNT = 15
_MAX_ALIAS_LENGTH = 40  # longer annotation columns are descriptions


@dataclass(frozen=True, repr=False)
class GeneSets:
    """The sets of one source that have a testable size. Feature `features[i]` is in the set `names[sets[i]]`."""

    source: str
    names: np.ndarray
    sets: np.ndarray
    features: np.ndarray
    background: np.ndarray  # a mask of the modelled features that are in any set, whatever its size
    total_count: int  # of sets, tested or not


def _index_columns(frame: pd.DataFrame) -> dict[str, str]:
    """Map each column name, in lower case and without punctuation, to the first column that has it."""
    return {re.sub(r"[\W_]", "", normalize_case(name)): name for name in reversed(frame.columns)}


def _list_feature_ids(labels: Iterable[str]) -> pd.Series:
    """Return each feature's label and, for a group such as "A;B", each of its ids, indexed by feature index."""
    return pd.Series([list(dict.fromkeys([label, *split_identifiers(label)])) for label in labels]).explode()


def _match_features(ids: pd.Series, queries: pd.Series) -> pd.DataFrame:
    """Return a row (`query`, `id`, `feature`) of indices for each query that matches one of a feature's `ids`."""
    matcher = LabelMatcher(ids.unique())
    matches = pd.DataFrame({"query": range(len(queries)), "id": matcher.find(queries)})
    return matches.merge(pd.DataFrame({"id": matcher.find(ids), "feature": ids.index}))


def read_annotation(spec: AnnotationSpec, labels: pd.Index, sources: dict[str, str]) -> pd.DataFrame:
    """Return the table's other columns, indexed by the feature `labels`. A feature's rows are joined with "; "."""
    origin, mode = spec.path if isinstance(spec.path, str) else "annotation", labels.name
    frame = read_frame(spec.path, filter(None, [mode, spec.id, spec.name, *_LIKELY_COLUMNS]), sources)
    names, ids = list(frame.columns), _list_feature_ids(labels)
    if spec.id:
        id_column = names[require_name(spec.id, names, f"{origin}: there is no column")]
    else:
        matcher = LabelMatcher(ids.unique())
        indices = {column: matcher.find_sampled(frame[name]) for column, name in enumerate(names)}
        id_column = names[choose_id_column(indices, names, [mode], origin)]
    matches = _match_features(ids, frame[id_column])
    if matches.empty:
        examples = format_unmatched(labels, frame[id_column].dropna(), f"its column '{id_column}'")
        raise InputError(f"{origin}: no row names a {mode} of the data. {examples} Use the same ids.")
    if len(names) == 1:
        raise InputError(f"{origin}: there is nothing beside '{id_column}'. Add a column such as 'name'.")
    rows = frame.drop(columns=id_column).iloc[matches["query"]].set_axis(matches["feature"])
    merged = pd.DataFrame({name: _join_rows(column) for name, column in rows.items()})
    return merged.reindex(range(len(labels))).set_axis(labels)


def _join_rows(column: pd.Series) -> pd.Series:
    texts: dict[int, dict[str, None]] = {}
    column = column.dropna()
    for feature, text in zip(column.index.tolist(), column.tolist(), strict=True):
        if not is_missing_text(text, none_is_missing=True):
            texts.setdefault(feature, {})[text] = None
    return pd.Series({feature: "; ".join(distinct) for feature, distinct in texts.items()}, dtype=object)


def make_display_names(annotation: pd.DataFrame, column: str | None = None) -> pd.Series:
    """Return a distinct name for each feature: from `column`, a column of names, or the finest known taxon.

    A feature without a name keeps its id, and a shared name gets the id appended.

    >>> table = pd.DataFrame({"genus": ["Blautia", "Blautia", None]}, ["OTU1", "OTU2", "OTU3"])
    >>> make_display_names(table).tolist()
    ['Blautia (OTU1)', 'Blautia (OTU2)', 'OTU3']
    """
    ids = pd.Series(annotation.index, annotation.index, dtype=object)
    names = pd.Series(None, annotation.index, dtype=object)
    for candidate in _list_name_candidates(annotation.astype(object), column):
        names = names.where(names.notna(), candidate)
    names = names.map(_shorten_name, na_action="ignore").astype(object)
    names = names.where(names.notna(), ids)
    return names.mask(names.duplicated(keep=False) & (names != ids), names + " (" + ids + ")").rename("name")


def _list_name_candidates(annotation: pd.DataFrame, column: str | None) -> list[pd.Series]:
    """Return columns of names, best first. A later one fills the missing values of the earlier ones."""
    names = list(annotation.columns)
    if column:
        return [annotation[names[require_name(column, names, "annotation: there is no column")]]]
    columns = {key: annotation[name] for key, name in _index_columns(annotation).items()}
    lineages = [columns[name] for name in _LINEAGE_COLUMNS if name in columns]
    if ranks := [columns[rank].fillna("") for rank in reversed(_TAXONOMIC_RANKS) if rank in columns]:
        lineages.insert(0, pd.Series(map(";".join, zip(*ranks, strict=True)), annotation.index))
    taxa = [lineage.map(_find_finest_taxon, na_action="ignore") for lineage in lineages]
    if "motu" in columns:  # the mOTUs profiler puts a taxonomy id, or NA, before each species
        taxa.insert(0, columns["motu"].replace(r"^(\d+|NA) ", "", regex=True))
    return [*(columns[name] for name in _NAME_COLUMNS if name in columns), *taxa]


def _find_finest_taxon(lineage: str) -> str | None:
    taxa = [re.sub("^[a-z]__", "", taxon.strip()) for taxon in re.split("[;|]", lineage)]
    taxa = [taxon for taxon in taxa if not is_missing_text(taxon, none_is_missing=True)]
    if len(taxa) > 1 and taxa[-1].islower():  # a specific epithet, or "uncultured"
        return " ".join(taxa[-2:])
    return taxa[-1] if taxa else None


def _shorten_name(name: str) -> str:
    """Drop a trailing list of sources or synonyms in square brackets, and truncate to fit a figure."""
    name = re.sub(r"(?<=\S) \[.*\]$", "", name)
    return name if len(name) <= _MAX_NAME_LENGTH else name[: _MAX_NAME_LENGTH - 1].rstrip() + "…"


def read_gene_sets(
    source: _SetSource, annotation: pd.DataFrame, size_range: tuple[int, int], sources: dict[str, str]
) -> GeneSets:
    """Read one entry of `gene_sets`. `annotation` is indexed by the modelled features."""
    columns = list(annotation.columns)
    if isinstance(source, str) and (indices := find_name(source, columns)):
        name = columns[indices[0]]
        title = f"the annotation's {name}"
        pairs = _explode_terms(pd.DataFrame({"set": annotation[name].to_numpy(), "feature": range(len(annotation))}))
        if pairs.empty:
            raise InputError(f"gene_sets: the annotation's column '{name}' is blank for every modelled feature.")
        total_count = pairs["set"].nunique()
    else:
        origin = source if isinstance(source, str) else "gene_sets"
        if columns and origin is source and not Path(origin).suffix and not Path(origin).expanduser().exists():
            hint = suggest_name(origin, columns)
            raise InputError(f"gene_sets: '{origin}' is neither a file nor a column of the annotation. {hint}")
        title, aliases = Path(origin).name, _list_aliases(annotation)
        listed = _read_memberships(source, origin, aliases, annotation.index.name, sources)
        members = pd.Series(listed["member"].unique())
        # The kind of id that identifies the most members is used for the whole source.
        matches = max((_match_features(ids, members) for ids in aliases), key=lambda rows: rows["id"].nunique())
        if matches.empty:
            examples = format_unmatched(annotation.index, listed["member"], "the file")
            raise InputError(
                f"{origin}: none of the {len(annotation):,} modelled features is in any set. {examples} "
                "Use sets with the same ids, or give an `annotation` with a column that has the sets' ids."
            )
        pairs = listed.merge(matches.assign(member=members.to_numpy()[matches["query"]]))[["set", "feature"]]
        total_count = listed["set"].nunique()
    pairs = pairs.drop_duplicates()
    background = np.bincount(pairs["feature"], minlength=len(annotation)) > 0
    codes, names = pd.factorize(pairs["set"], sort=True)
    sizes = np.bincount(codes)
    kept = (sizes >= size_range[0]) & (sizes <= size_range[1])
    sets, features = (np.cumsum(kept) - 1)[codes[kept[codes]]], pairs["feature"].to_numpy()[kept[codes]]
    return GeneSets(title, np.array(names, dtype=object)[kept], sets, features, background, total_count)


def _list_aliases(annotation: pd.DataFrame) -> list[pd.Series]:
    """Return the features' ids and each short annotation column, indexed by feature index."""
    columns = [column.dropna() for _, column in annotation.reset_index(drop=True).astype(object).items()]
    short = [column for column in columns if len(column) and column.str.len().median() <= _MAX_ALIAS_LENGTH]
    return [_list_feature_ids(annotation.index), *(column.str.split(r"; ?").explode() for column in short)]


def _explode_terms(pairs: pd.DataFrame) -> pd.DataFrame:
    pairs = pairs.dropna()
    terms = {cell: split_terms(cell) for cell in pairs["set"].unique()}
    return pairs.assign(set=[terms[cell] for cell in pairs["set"].tolist()]).explode("set").dropna()


def _read_memberships(
    source: _SetSource, origin: str, aliases: list[pd.Series], feature_mode: str, sources: dict[str, str]
) -> pd.DataFrame:
    """Return a row for each `set` and `member`, whatever the source's format."""
    if isinstance(source, Mapping):
        return pd.DataFrame({"set": list(source), "member": list(source.values())}).explode("member").dropna()
    matcher = LabelMatcher(pd.concat(aliases).unique())
    suffixes = Path(origin.lower().removesuffix(".gz")).suffixes[-2:]
    if {".gmt", ".gaf", ".txt", ".tsv"} & set(suffixes):
        with open_input(origin, "a file of gene sets") as file:
            sources[origin] = hash_file(file)
            with (gzip.open if file.suffix.lower() == ".gz" else open)(file, "rt", encoding="utf-8-sig") as stream:
                lines = [line.rstrip("\n") for line in stream if line.strip() and not line.startswith("#")]
        if ".gaf" in suffixes or any(line.startswith("!gaf-version") for line in lines[:5]):
            return _parse_gaf(origin, lines, matcher)
        if ".gmt" in suffixes or _is_gmt(lines[:200], aliases, matcher):
            return _parse_gmt(origin, lines)
    frame = read_frame(source, [feature_mode, *_LIKELY_COLUMNS, *_SET_COLUMNS], sources)
    if not _is_wide_table(frame, matcher, feature_mode):
        return _parse_long_table(origin, frame, matcher, feature_mode)
    if matcher.count_matches(pd.Series(frame.columns)) > frame.shape[1] / 2:
        raise InputError(
            f"{origin}: the first row lists features, not the names of sets. Give each set a column under its name, "
            "or save a row for each set as a .gmt file, between tabs."
        )
    return frame.melt(var_name="set", value_name="_member").dropna().rename(columns={"_member": "member"})


def _is_wide_table(frame: pd.DataFrame, matcher: LabelMatcher, feature_mode: str) -> bool:
    """Return whether each column is a set: several hold features, and none has a long table's name or repeats."""
    columns = [column.dropna() for _, column in frame.items()]
    return (
        not _index_columns(frame).keys() & {feature_mode, *_LIKELY_COLUMNS, *_SET_COLUMNS}
        and all(column.nunique() >= 0.75 * len(column) for column in columns)
        and sum(matcher.count_matches(column) > 0 for column in columns) > 1
    )


def _is_gmt(lines: list[str], aliases: list[pd.Series], matcher: LabelMatcher) -> bool:
    """Return whether some line lists several features after two other fields, as no row of a long table does."""
    rows = [line.split("\t") for line in lines]
    descriptions = pd.Series([cell for row in rows for cell in row[1:2] if cell != row[0]], dtype=object)
    if matcher.count_matches(descriptions) > 1 and (matcher.find(rows[0]) < 0).all():  # a column for each set
        return False
    cells = pd.Series([row[2:] for row in rows], dtype=object).explode().dropna()
    for ids in aliases:
        matches = _match_features(ids, cells).drop_duplicates("query")
        if (matches.groupby(cells.index[matches["query"]])["feature"].nunique() >= 4).any():
            return True
    return False


def _parse_gmt(origin: str, lines: list[str]) -> pd.DataFrame:
    names, members = [], []
    for line in lines:
        name, description, *genes = [cell.strip(' "') for cell in [*line.split("\t"), ""]]
        if _ACCESSION.fullmatch(name) and " " in description:
            name = f"{description} [{name}]"
        genes = list(filter(None, genes))
        names += [name] * len(genes)
        members += genes
    if not members:
        raise InputError(f"{origin}: there is no set. Give each a line: name, description and members, between tabs.")
    return pd.DataFrame({"set": names, "member": members})


def _parse_gaf(origin: str, lines: list[str], matcher: LabelMatcher) -> pd.DataFrame:
    """Parse GO annotations, skipping negated ones. Members are the object ids, symbols or synonyms."""
    rows = [line.split("\t") for line in lines if not line.startswith("!")]
    if not rows or min(map(len, rows)) < _GAF_COLUMN_COUNT:
        raise InputError(f"{origin}: a GAF file needs at least {_GAF_COLUMN_COUNT} tab-separated columns in each row.")
    rows = [[row[1], row[2], row[10], row[4]] for row in rows if not re.search(r"\bNOT\b", row[3])]
    table = pd.DataFrame(rows, columns=["id", "symbol", "synonym", "set"])
    members = max(table["id"], table["symbol"], table["synonym"].str.split("|").explode(), key=matcher.count_matches)
    return pd.DataFrame({"set": table["set"].loc[members.index].to_numpy(), "member": members.to_numpy()})


def _parse_long_table(origin: str, frame: pd.DataFrame, matcher: LabelMatcher, feature_mode: str) -> pd.DataFrame:
    """Parse a table whose member column is the one that holds the most features."""
    if frame.shape[1] < 2:
        raise InputError(
            f"{origin}: a table of sets needs two columns, 'set' and '{feature_mode}', and a row for each pair."
        )
    columns = _index_columns(frame)
    set_columns = [columns[name] for name in _SET_COLUMNS if name in columns]
    member_column = max(
        sorted(frame, key=set_columns.__contains__), key=lambda name: matcher.count_matches(frame[name])
    )
    set_column = next(name for name in [*set_columns, *frame] if name != member_column)
    pairs = pd.DataFrame({"set": frame[set_column], "member": frame[member_column]})
    if not set_columns and (matcher.find([member_column])[0] >= 0 or set_column in set(frame[set_column])):
        pairs.loc[len(pairs)] = [set_column, member_column]  # the first row is data, not a header
    if pairs.dropna().empty:
        raise InputError(
            f"{origin}: no row has both a '{set_column}' and a '{member_column}'. Check that the file is complete."
        )
    return _explode_terms(pairs)
