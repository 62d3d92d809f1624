"""Builds JSON schemas, by hand and at random."""

from hypothesis import strategies as st

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
NULL = {"type": "null"}


def closed(**properties):
    required = list(properties)
    return {"type": "object", "properties": properties, "required": required} | {
        "additionalProperties": False
    }


def array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


LEAVES = st.sampled_from([STRING, INTEGER, NULL, {"type": ["number", "null"]}, {"enum": [0, ""]}])
BOUNDED = st.integers(-50, 50).map(lambda low: INTEGER | {"minimum": low, "maximum": low + 2})
SCHEMAS = st.recursive(
    LEAVES | BOUNDED,
    lambda inner: (
        st.builds(array, inner, minItems=st.integers(0, 3))
        | st.dictionaries(st.text(max_size=3), inner, max_size=3).map(lambda f: closed(**f))
        | st.lists(inner, min_size=1, max_size=3).map(lambda branches: {"anyOf": branches})
    ),
    max_leaves=12,
)
