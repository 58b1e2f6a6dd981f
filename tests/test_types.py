import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey import CoveyError, types
from covey.types import SERVER, Federated, Sequence, Struct, Tensor, bind, parse


def test_predicates_and_notation_match_the_reference(vectors):
    for case in vectors("types.json")["types"]:
        type = parse(case["type"])
        assert case == {
            "type": str(type),
            "sum_compatible": types.is_sum_compatible(type),
            "average_compatible": types.is_average_compatible(type),
            "integers": types.is_structure_of_integers(type),
            "floats": types.is_structure_of_floats(type),
        }


def test_assignability_matches_the_reference(vectors):
    for case in vectors("types.json")["assignable"]:
        assert parse(case["target"]).accepts(parse(case["source"])) == case["assignable"], case


def test_bfloat16_is_a_float():
    assert types.is_average_compatible(parse("bfloat16[2]"))
    assert types.is_structure_of_floats(parse("bfloat16[2]"))


def test_unknown_rank_takes_any_shape_and_fits_no_other():
    assert parse("int32[...]").accepts(parse("int32[2,?]"))
    assert not parse("int32[?]").accepts(parse("int32[...]"))
    assert not types.is_sum_compatible(parse("int32[...]"))


def test_a_type_variable_refuses_to_answer():
    with pytest.raises(CoveyError, match="until it is bound"):
        parse("T").accepts(parse("int32"))


def test_a_refusal_names_the_field():
    reason = parse("<a=<b=int32>>").refusal(parse("<a=<b=bool>>"))
    assert reason == "Field `a.b` is bool, where int32 is expected."


tensors = st.builds(
    Tensor,
    st.sampled_from(["bool", "int8", "bfloat16", "str"]),
    st.none() | st.lists(st.none() | st.integers(0, 9), max_size=3).map(tuple),
)
structs = st.recursive(
    tensors,
    lambda inner: (
        st.dictionaries(st.text(max_size=4), inner, max_size=3).map(
            lambda fields: Struct(tuple(fields.items()))
        )
        | st.lists(inner, max_size=3).map(Struct.of)
    ),
    max_leaves=6,
)


@given(structs)
def test_any_type_is_read_back_from_its_text(member):
    type = Federated(Sequence(member), types.CLIENTS)
    assert parse(str(type)) == type
    assert type.accepts(type)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("float", "Did you mean float"),
        ("Float32", "Did you mean float32"),
        ("{float32}", "Expected `@`"),
        ("float32@clients", "Expected SERVER or CLIENTS"),
        ("float32[-1]", "Expected a size"),
        ("float32[]", "Expected a size"),
        ("<a=int32 b=int32>", "Expected `,` or `>`"),
        ("<a=int32,a=int32>", "names a field twice"),
        ("<int32,", "Expected a type"),
        ("", "Expected a type"),
        ("int32 int32", "Expected the end"),
        ("int32**", "cannot stand inside a sequence"),
        ("{<a=int32@SERVER>}@CLIENTS", "Field `a` is int32@SERVER"),
        pytest.param("<" * 100_000, "nest at most 64", id="deep"),
    ],
)
def test_bad_text_is_refused_with_the_cause(text, message):
    with pytest.raises(CoveyError, match=message):
        parse(text)


@pytest.mark.parametrize(
    ("pattern", "concrete", "expected"),
    [
        ("<T,T*>", "<int32,int32*>", "int32"),
        ("<T,T>", "<int32[2],int32[?]>", "int32[?]"),
        ("<(T -> bool),T>", "<(int32[?] -> bool),int32[3]>", "int32[?]"),
        ("<T,T>", "<<>,<>>", "<>"),
    ],
)
def test_binding_finds_a_type_that_suits_every_use(pattern, concrete, expected):
    assert bind(parse(pattern), parse(concrete)) == {"T": parse(expected)}


@pytest.mark.parametrize(
    ("pattern", "concrete"),
    [
        ("<T,T>", "<<>,int32>"),
        ("( -> T)", "(int32 -> int32)"),
        ("(T -> T)", "( -> int32)"),
        ("<(T -> bool),T>", "<(int32[3] -> bool),int32[?]>"),
        ("<T,int32>", "<int32,bool>"),
        ("T@SERVER", "int32@CLIENTS"),
        ("<a=T>", "<b=int32>"),
    ],
)
def test_binding_refuses_a_mismatch(pattern, concrete):
    with pytest.raises(CoveyError):
        bind(parse(pattern), parse(concrete))


def test_transform_rebuilds_from_the_leaves_and_keeps_containers():
    type = Struct(parse("<{T}@CLIENTS,<U@SERVER>>").fields, container=list)
    stripped = types.transform(type, lambda t: t.member if isinstance(t, Federated) else t)
    assert (str(stripped), stripped.container) == ("<T,<U>>", list)


def test_contains_only_looks_at_every_depth():
    assert types.contains_only(parse("<int32,<bool>>"), Struct, Tensor)
    assert not types.contains_only(parse("<int32,<bool*>>"), Struct, Tensor)


def test_same_placement_looks_inside_structs():
    assert types.same_placement(parse("<int32@SERVER>"), Federated(Tensor("bool"), SERVER))
    assert not types.same_placement(parse("<int32@SERVER,{int32}@CLIENTS>"))
    assert not types.same_placement(parse("int32"), parse("int32"))


def test_types_are_used_without_jax():
    code = "import sys, covey; covey.types.parse('bfloat16').numpy; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
