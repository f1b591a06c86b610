# Decides which containers count as one leaf when a batch is cut or joined.
#
# A column is a list with an item, such as a number or a string, for each row of the batch.
# It uses trees.

cdef tuple ITEM_TYPES = (NoneType, Number, np.generic, str, bytes, bytearray, os.PathLike,
                         datetime.date, datetime.timedelta)


cpdef bint is_column(node) except -1:
    """Whether it is a list of items, of which some but not all may be None."""
    cdef bint has_item = False
    if not isinstance(node, list):
        return False
    known = None
    for item in node:
        if type(item) is not known and not isinstance(item, (int, float, str)):
            if cnp.PyArray_CheckExact(item) or not isinstance(item, ITEM_TYPES):
                return False
            known = type(item)
        has_item |= item is not None
    return has_item


def is_ambiguous(node):
    """Whether it is a list that holds lists and no array, which may be samples or columns."""
    if not isinstance(node, list) or not node or is_column(node):
        return False
    if hasattr(node[0], "shape") and not isinstance(node[0], np.generic):
        return False

    def is_list_of_items(inner):
        return inner is not node and isinstance(inner, list) and (not inner or is_column(inner))

    kinds = set(map(type, flatten(node, False, is_list_of_items)[0]))
    return (all([issubclass(kind, (*ITEM_TYPES, list)) for kind in kinds])
            and any([issubclass(kind, list) for kind in kinds]))


cpdef bint is_batch_leaf(container) except -1:
    """Whether a container is one leaf of a batch: a list of rows, or SciPy's DOK matrix."""
    if isinstance(container, list):
        return is_column(container) or is_ambiguous(container)
    return (type(container) is not dict and isinstance(container, dict)
            and family_of(container) == "scipy sparse")


def is_shard_leaf(container):
    """Like `is_batch_leaf`, for a shard, whose piece of a column may be empty or all None."""
    if isinstance(container, list):
        for item in container:
            if item is not None:
                break
        else:
            return True
    return is_batch_leaf(container)
