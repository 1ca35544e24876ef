"""Reading the files of a table, BIOM or AnnData source, and joining them."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rankpick.config.data import DataSpec, has_wildcard
from rankpick.exceptions import InputError
from rankpick.io.annotated import read_annotated
from rankpick.io.dataset import LIBRARY_FIELDS, Measurements, ReadOptions, find_sample_axis
from rankpick.io.formats import get_source_name, read_table
from rankpick.io.labels import match_names, require_name, sort_naturally
from rankpick.io.layouts import TableReader
from rankpick.io.libraries import aggregate_features
from rankpick.io.sample_sheet import SampleSheet
from rankpick.io.table import require_ignored
from rankpick.utils.resources import require_tensor_memory
from rankpick.utils.text import format_list, format_quoted

_WILDCARD = re.compile(r"[*?]|\[.+?\]")
# The rows in which HTSeq, STAR and HUMAnN count unassigned reads, and MaxQuant's decoys and contaminants.
_NON_FEATURE = re.compile(
    r"(__(no_feature|ambiguous|too_low_aQual|not_aligned|alignment_not_unique)"
    r"|N_(unmapped|multimapping|noFeature|ambiguous)|(READS_)?UNMAPPED|UNGROUPED|UNINTEGRATED)($|\|)|(REV|CON)__"
)
_RANK_NAMES = ("domain", "kingdom", "phylum", "class", "order", "family", "genus", "species")
_RANKS = {f"{name[0]}__": name for name in _RANK_NAMES} | {"t__": "strain"}
_LINEAGE_SEPARATOR = re.compile(r"\||; ?(?=[a-z]__)")


def read_tables(spec: DataSpec, options: ReadOptions) -> Measurements:
    """Read and join the tables, BIOM files or AnnData objects of `spec.path`."""
    assert spec.path and spec.modes
    origin, names = ", ".join(map(get_source_name, spec.path)), spec.design_names
    sample_mode = spec.modes[find_sample_axis(spec.modes, options.sample_mode)]
    sources = _expand_wildcards(spec.path)
    sheet = None if spec.samples is None else SampleSheet(read_table(spec.samples, match_names(names)), names)
    is_by_file = False
    if spec.kind == "annotated":
        files = [read_annotated(source, spec, sample_mode, sheet, options) for source, _ in sources]
    else:
        file_ids = _choose_file_ids([parts for _, parts in sources], sheet if spec.has_many_files else None)
        file_labels = sheet.find_constant_labels(list(filter(None, file_ids))) if sheet and any(file_ids) else {}
        reader = TableReader(spec, spec.modes, sample_mode, sheet, options, file_labels)
        files = [reader.read(source, parts[0], id_) for (source, parts), id_ in zip(sources, file_ids, strict=True)]
        if options.strict:
            require_ignored(spec.ignore, list(reader.column_names), files[0].origin)
        is_by_file = any(file.label_origins or (file.names is not None and file.names.nunique() == 1) for file in files)

    fill_value = 0.0 if spec.absent == "zero" else np.nan if spec.absent or is_by_file else None
    if _have_same_features(files):  # then they are aggregated once
        files = [_concatenate_files(files, origin, fill_value)]
    measurements = _concatenate_files(aggregate_features(files, spec.aggregate, options.annotation), origin, fill_value)
    replicate, group = spec.get_role_column("replicate"), spec.get_role_column("group")
    measurements = replace(measurements, sample_mode=sample_mode, replicate=replicate, group=group)
    if sheet and spec.kind != "annotated":
        measurements = sheet.join(measurements, spec.exclude)
    design, covariates = measurements.design, measurements.covariates
    if absent := [name for name in names if name not in design or design[name].isna().any()]:
        raise InputError(f"{origin}: nothing gives the {absent[0]}. Add a part (?P<{absent[0]}>…) to `columns`.")
    extra_parts = design.drop(columns=[*names, *covariates], errors="ignore").astype(object)
    measurements = replace(measurements, design=design[names], covariates=covariates.join(extra_parts))
    return _select_level(_drop_non_features(measurements), spec.level)


def _expand_wildcards(sources: Sequence[Any]) -> list[tuple[Any, list[str]]]:
    """Return each source with the parts of its path that may identify it, the longest first."""
    expanded = []
    for source in sources:
        if not isinstance(source, str):
            expanded.append((source, [""]))
            continue
        paths, parts = [source], Path(os.path.expanduser(source)).parts  # noqa: PTH111
        if has_wildcard(source):
            paths = sort_naturally(glob.glob(str(Path(*parts)), recursive=True))  # noqa: PTH207
            if not paths:
                raise InputError(f"{source}: no file matches. Relative paths start from {Path.cwd()}.")
        start = next((index for index, part in enumerate(parts) if _WILDCARD.search(part)), len(parts) - 1)
        prefix, *_, suffix = _WILDCARD.split(parts[start]) * 2
        for path in paths:
            tail = Path(*Path(os.path.expanduser(path)).parts[start:])  # noqa: PTH111
            name = tail.parts[0]
            stems = [name.removesuffix(suffix), name.removesuffix(suffix).removeprefix(prefix), name.partition(".")[0]]
            expanded.append((path, [tail.as_posix(), path, name, Path(name).stem, *stems, Path(path).parent.name]))
    return expanded


def _choose_file_ids(names_by_file: list[list[str]], sheet: SampleSheet | None) -> Sequence[str | None]:
    """Return each file's name in the sheet: the part of the paths that it lists most often."""
    candidates = list(zip(*names_by_file, strict=False))
    counts = [sheet.count_ids(names) if sheet else 0 for names in candidates]
    return candidates[np.argmax(counts)] if any(counts) else [None] * len(names_by_file)


def _have_same_features(files: Sequence[Measurements]) -> bool:
    return all(file.features is files[0].features or file.features == files[0].features for file in files)


def _concatenate_files(files: Sequence[Measurements], origin: str, fill_value: float | None) -> Measurements:
    """Concatenate the libraries. Keep the union of the features with a `fill_value`, and else the intersection."""
    first = files[0]
    if len(files) == 1:
        return first
    file_counts = pd.Series(len(files), first.features)
    if not (has_same_features := _have_same_features(files)):
        file_counts = pd.Series([feature for file in files for feature in file.features]).value_counts(sort=False)
    is_shared = file_counts == len(files)
    if not is_shared.any() and (fill_value is None or file_counts.max() == 1):
        examples = format_quoted(file.features[0] for file in files)
        raise InputError(f"{origin}: no {first.modes[0]} is in every file. Their labels look like {examples}.")
    note = f"{len(files):,} files were joined on {is_shared.sum():,} shared features"
    if unshared_count := (~is_shared).sum():
        outcomes = {None: "were left out", 0.0: "are zero there"}
        outcome = outcomes.get(fill_value, "are missing there. Hint: `absent: zero` reads them as zeros")
        note += f"; {unshared_count:,} that some file lacks {outcome}"

    features = file_counts.index[is_shared] if fill_value is None else file_counts.index
    locations = [(file.locate, index) for file in files for index in file.design.index]
    require_tensor_memory((len(features), len(locations)), [first.modes[0], "samples"], origin)
    values = np.full((len(features), len(locations)), fill_value or 0.0, order="F")
    offsets = np.cumsum([len(file.design) for file in files])
    for file, columns in zip(files, np.hsplit(values, offsets[:-1]), strict=True):
        if has_same_features:
            columns[:] = file.values
        else:
            rows = features.get_indexer(file.features)
            columns[rows[rows >= 0]] = file.values[rows >= 0]
    tables: dict[str, Any] = {}
    for name in LIBRARY_FIELDS:
        parts = [getattr(file, name) for file in files]
        tables[name] = None if any(part is None for part in parts) else pd.concat(parts, ignore_index=True)
    annotations = [file.annotation for file in files if file.annotation is not None]
    return replace(
        first,
        origin=origin,
        features=features.tolist(),
        values=values,
        locate=lambda index: locations[index][0](locations[index][1]),
        annotation=pd.concat(annotations) if annotations else None,
        notes=(*dict.fromkeys(note for file in files for note in file.notes), f"{note}."),
        steps=tuple(dict.fromkeys(step for file in files for step in file.steps)),
        sources={path: digest for file in files for path, digest in file.sources.items()},
        **tables,
    )


def _drop_non_features(measurements: Measurements) -> Measurements:
    mask = np.array([bool(_NON_FEATURE.match(feature)) for feature in measurements.features])
    if not mask.any():
        return measurements
    names = format_quoted(sorted(compress(measurements.features, mask)))
    if mask.all():
        raise InputError(f"{measurements.origin}: there is no feature, only {names}. Check the file.")
    return measurements.select_features(~mask).add_notes(f"Left out as unassigned reads or decoys: {names}.")


def _select_level(measurements: Measurements, level: str | None) -> Measurements:
    """Keep one level of nested features, as MetaPhlAn and HUMAnN list them, so that each read is counted once."""
    origin, features = measurements.origin, set(measurements.features)
    paths = {tuple(_LINEAGE_SEPARATOR.split(name)) for name in features if "|" in name or ";" in name}
    child_count = sum(path[:-1] in paths or (len(path) == 2 and path[0] in features) for path in paths)
    if child_count <= max(1, len(paths) / 2):
        if level:
            raise InputError(f"{origin}: no {measurements.modes[0]} lies within another, so remove `level`.")
        return measurements
    lineages = [_LINEAGE_SEPARATOR.split(feature) for feature in measurements.features]
    if any(lineage[0][:3] in _RANKS for lineage in lineages):
        feature_levels = [_RANKS.get(lineage[-1][:3]) for lineage in lineages]
        levels = [rank for rank in _RANKS.values() if rank in feature_levels]
        default = "species" if "species" in levels else levels[-1]
    else:
        feature_levels = ["total" if len(lineage) == 1 else "stratified" for lineage in lineages]
        levels, default = ["total", "stratified"], "total"
    level = levels[require_name(level or default, levels, f"{origin}: there is no `level`")]
    mask = np.array([feature_level == level for feature_level in feature_levels])
    return measurements.select_features(mask).add_notes(
        f"The table lists each read at several levels ({format_list(levels, 9)}), so only the {mask.sum():,} of "
        f"{len(mask):,} features at the {level} level were read. Hint: `level`, under `data`, chooses another."
    )
