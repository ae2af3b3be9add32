"""Reducing a multi-label data set's labels to those of one tag."""

from dataclasses import replace

import numpy as np

from pinprick.data.class_lists import ClassList
from pinprick.data.readers.arrays import to_numpy
from pinprick.data.source import LabelColumn, ReadContext
from pinprick.data.text import format_list
from pinprick.labels import TagClasses


def select_tag_labels(
    column: LabelColumn, classes: TagClasses, context: ReadContext
) -> LabelColumn:
    """Converts multi-hot rows and class names. Any other column is left for `resolve_labels`."""
    try:
        values = to_numpy(column.values)
    except ValueError:  # Ragged rows.
        return column
    if values.ndim == 2 and classes.tag_index is not None:
        width = values.shape[1]
        # Without the model's tag count, two columns are the one-hot rows of [not tag, tag].
        is_multi_hot = width == classes.tag_count if classes.tag_count else width > 2
        if is_multi_hot and classes.tag_index < width:
            return replace(column, values=values[:, classes.tag_index], class_names=None)
    if values.ndim != 1:
        return column
    is_indexed = column.class_names and values.dtype.kind in "iu"
    names = np.array(column.class_names).take(values, mode="clip") if is_indexed else values
    class_list, distinct_names = ClassList(classes), set(map(str, names.tolist()))
    negatives = sorted(name for name in distinct_names if class_list.find_indices(name) != [1])
    if len(negatives) == len(distinct_names) or any(n.isdecimal() or not n for n in negatives):
        return column
    if negatives:
        context.add_notice(f"These labels count as {classes[0]!r}: {format_list(negatives, 10)}.")
    is_tagged = ~np.isin(names.astype(str), negatives)
    return replace(column, values=is_tagged.astype(int), class_names=None)
