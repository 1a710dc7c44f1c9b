"""Our nodes in hand-written ONNX models: attributes, lists, shape inference and refusals. Users'
saved models spell nodes as these do, so they must run in every release."""

import ext_tensor as et
import numpy as np
import pytest
from ext_tensor import ops
from support.asserts import refused
from support.onnx_models import assert_equal, provider, run, session_of  # noqa: F401
from support.paths import EXAMPLES

X = np.float32([[-1, 2, -3], [4, -5, 6]])
ROW = np.float32([1, -2, 3, -4, 5, 6])


pytestmark = pytest.mark.usefixtures("provider")


@pytest.fixture(autouse=True)
def libraries(shipped, probes, trainable):
    pass


def test_attributes_go_by_name_and_may_be_left_out():
    graph = """(float[N, 3] x, float[3] alpha, int32[3] offsets) => (float[N, 3] y, float[2, 3] z) {
        y = ext_tensor.prelu<mode = "channel">(x, alpha)
        z = ext_tensor.sequence_pool<pool_type = "SUM", pad_value = 7.5>(y, offsets)
    }"""
    got = run(graph, X, np.float32([1, 2, 3]), np.int32([0, 0, 2]))
    assert_equal(got, np.float32([[[-1, 2, -9], [4, -10, 6]], [[7.5] * 3, [3, -8, -3]]]))


@pytest.mark.parametrize("counts", ["", ", xs__count = 2", ", xs__count = 2, offsets__count = 2"])
def test_lists_are_flattened_in_declared_order(counts):
    graph = f"""(float[2, 3] a, float[6] b, int64[2] i, int32[2] j) => (float[1, 4] y) {{
        y = ext_tensor.sequence_pool_concat<pool_types = "max,sum"{counts}>(a, b, i, j)
    }}"""
    got = run(graph, X, ROW, np.int64([0, 2]), np.int32([0, 6]))
    assert_equal(got, [np.float32([[4, 2, 6, 9]])])


@pytest.mark.parametrize(
    ("attributes", "inputs", "want"),
    [
        ("tables__count = 2, weights__count = 0", "x, x", [3, -3, 3, 4, 2, 6]),
        ('tables__count = 2, weights__count = 0, table_of = ""', "x, x", [3, -3, 3, 4, 2, 6]),
        ("tables__count = 1, weights__count = 0, table_of = [0, 0]", "x", [3, -3, 3, 4, 2, 6]),
        (
            "tables__count = 1, weights__count = 2, table_of = [0, 0]",
            "x, w, w",
            [9, -12, 15, 8, -2, 12],
        ),
    ],
    ids=["own_tables", "empty_table_of", "shared_table", "weights"],
)
def test_lists_of_two_lengths_and_an_optional_one_go_by_their_counts(attributes, inputs, want):
    graph = f"""(int64[2] i, int32[2] o, float[2, 3] x, float[2] w) => (float[1, 6] y) {{
        y = ext_tensor.embedding_pool<pool_types = "sum,max", {attributes}>(i, i, o, o, {inputs})
    }}"""
    got = run(graph, np.int64([1, 0]), np.int32([0, 2]), X, np.float32([2, -1]))
    assert_equal(got, [np.float32([want])])


@pytest.mark.parametrize(
    ("node", "seen"),
    [
        ("presence()", [0, 0, 0, 0, 0, 0]),
        ("presence<one__count = 1>(x)", [1, 6, 1, 0, 0, 0]),
        ("presence<one__count = 0, written__count = 0>(x, x)", [0, 0, 0, 1, 2, 0]),
        ("presence<many__count = 2, written__count = 0>(x, x, x)", [1, 6, 1, 1, 2, 0]),
    ],
)
def test_an_absent_input_takes_no_position(node, seen):
    got = run(f"(float[6] x) => (int64[6] y) {{ y = probes.{node} }}", ROW)
    assert_equal(got, [np.int64(seen)])


def test_a_lone_optional_input_needs_no_count():
    graph = """(float[6] x) => (float[6, 1] a, float[6, 2] b) {
        a = probes.late_required<count = 1>(x)
        b = probes.late_required<count = 2>(x, x)
    }"""
    assert [each.shape for each in run(graph, ROW)] == [(6, 1), (6, 2)]


def test_an_optional_output_with_no_name_is_not_computed():
    graph = """(float[6] x) => (float[6] second, int64 wanted) {
        "", "", second, wanted = probes.fill_wanted(x)
    }"""
    assert_equal(run(graph, ROW), [np.full(6, 3, np.float32), np.int64(1)])


def test_the_gradient_of_an_absent_input_takes_no_position(probes):
    graph = """(float[6] x, float g) => (float[6] a, float[6] b, float[6] c) {
        a = probes.total_grad<xs__count = 1>(x, g)
        b, c = probes.total_grad<xs__count = 1>(x, g, x)
    }"""
    g = np.array(2, np.float32)
    (x_grad,), bias_grad = probes.total_grad([ROW], g, ROW)
    assert_equal(run(graph, ROW, g), [x_grad, x_grad, bias_grad])


def test_lists_of_outputs_are_flattened():
    graph = """(float[6] x) => (float[?] a, float[?] b, float[?] c, float[?] d) {
        a, b = shipped.split<lengths = [1, 5]>(x)
        c, "", d = shipped.chunk<count = 3>(x)
    }"""
    assert_equal(run(graph, ROW), [ROW[:1], ROW[1:], ROW[:2], ROW[4:]])


@pytest.mark.parametrize(
    ("attributes", "text"),
    [
        ("", '1 -9223372036854775808 inf é, "=\\) bfloat16 average -inf 1 <a> <> <b]>'),
        (
            """<flag = 0, n = 5000000000, limit = 0.5, label = "a,b", dtype = "int8", mode = "sum",
                bounds = [1.5, 2.5], words = "", modes = "down,up", flags = [1, 0]>""",
            "0 5000000000 0.5 a,b int8 sum 1.5 2.5 1/1 0/0",
        ),
        (
            r"""<flag = "1", n = "-3", limit = "1e300", label = "", bounds = "nan,1e-300",
                 words = "a\\,b,\\\\,,", modes = "up", flags = "1">""",
            r"1 -3 1e+300  bfloat16 average nan 1e-300 <a,b> <\> <> 0/1",
        ),
        (
            '<limit = 3, bounds = [1, 2], label = "é", words = ",">',
            "1 -9223372036854775808 3 é bfloat16 average 1 2 <>",
        ),
    ],
    ids=["defaults", "native", "strings", "ints_for_floats"],
)
def test_every_kind_of_attribute(attributes, text):
    (got,) = run(f"() => (uint8[?] text) {{ text = probes.echo{attributes}() }}")
    assert got.tobytes().decode() == text


def test_a_number_for_a_pointwise_input_is_an_attribute():
    graph = """(double[1] x, int64[1] n, float16[1] h) => (double[1] y, int64[1] m, float16[1] g) {
        y = ext_tensor.elementwise_sub<x__number = "0.1">(x)
        m = ext_tensor.elementwise_add<y__number = 9007199254740993>(n)
        g = ext_tensor.elementwise_div<y__number = 131072.0>(h)
    }"""
    got = run(graph, [0.0], [0], np.float16([1024]))
    assert_equal(got, [[0.1], [2**53 + 1], np.float16([2**-7])])


def test_the_example_ops_run_unchanged():
    nms, swiglu = (et.build(EXAMPLES / name, cuda=False) for name in ("nms.c", "swiglu.c"))
    session = session_of("""(float[N, 4] boxes, float[N] s) => (int64[?] kept, float[N] y) {
        y = swiglu.swiglu(s, s)
        kept = nms.nms<iou_threshold = 0.25>(boxes, y)
    }""")
    boxes = np.float32([[0, 0, 2, 2], [0, 0, 2, 3], [5, 5, 6, 6]])
    for count in 3, 2, 0:
        y = swiglu.swiglu(scores := np.abs(ROW[:count]), scores)
        assert_equal(run(session, boxes[:count], scores), [nms.nms(boxes[:count], y, 0.25), y])


def test_empty_tensors():
    graph = """(float[N, 3] x, int64[B] offsets) => (float[N, 3] y, float[?, 3] z) {
        y = ext_tensor.elementwise_add(x, x)
        z = ext_tensor.sequence_pool<pad_value = 2.0>(y, offsets)
    }"""
    assert_equal(run(graph, X[:0], [0, 0]), [X[:0], np.full((1, 3), 2, np.float32)])
    assert_equal(run(graph, X[:0], [0]), [X[:0], X[:0]])


ONNX_CODES = {
    **{"float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7},
    **{"bool": 9, "float16": 10, "float64": 11, "uint32": 12, "uint64": 13, "bfloat16": 16},
    **{"float8_e4m3fn": 17, "float8_e5m2": 19},
}


@pytest.mark.parametrize(("dtype", "code"), ONNX_CODES.items())
def test_each_dtype_is_the_one_that_onnx_runtime_means(dtype, code):
    graph = f"""(float[4] x) => (float[4] a, float[4] b) {{
        ours = ext_tensor.cast<dtype = "{dtype}">(x)
        a = Cast<to = 1>(ours)
        theirs = Cast<to = {code}>(x)
        b = ext_tensor.cast<dtype = "float32">(theirs)
    }}"""
    x = np.float32([0, 1, 96, 224 if dtype.startswith("u") else -3])
    want = np.float32(x != 0) if dtype == "bool" else x
    assert_equal(run(graph, x), [want, want])


# ---- Shapes --------------------------------------------------------------------------------------


def inferred(inputs, node, dtype="float"):
    """The shape that ONNX Runtime gives to a value of which the graph says nothing."""
    session = session_of(f"({inputs}) => ({dtype}[] y) {{ t = {node} y = Identity(t) }}")
    shape = session.get_outputs()[0].shape
    return [None if str(size).startswith("unknown") else size for size in shape]


@pytest.mark.parametrize(
    ("inputs", "node", "shape"),
    [
        ("float[N, C, 4] x, float[C] a", 'ext_tensor.prelu<mode = "channel">(x, a)', ["N", "C", 4]),
        ("float[N, 1] x, float[M] z", "ext_tensor.elementwise_add(x, z)", ["N", "M"]),
        ("float[N, 3] x, float[N] z", "ext_tensor.elementwise_add<axis = 0>(x, z)", ["N", 3]),
        ("float[N, 2] x, float[M, 2] z", "ext_tensor.elementwise_add(x, z)", [None, 2]),
        ("float[N] x", "ext_tensor.elementwise_add<y__number = 1>(x)", ["N"]),
        ("float[R, H] x, int64[4] o", "ext_tensor.sequence_pool(x, o)", [3, "H"]),
        ("float[R, H] x, int64[K] o", "ext_tensor.sequence_pool(x, o)", [None, "H"]),
        (
            "int64[B, S] i, int64[1, S] j, float[V, 8] e, float[8] w",
            "ext_tensor.emb_layernorm(i, j, e, e, w, w)",
            ["B", "S", 8],
        ),
        (
            "int64[T] i, int64[4] o, float[V, 8] e",
            """ext_tensor.embedding_pool<pool_types = "sum,max", table_of = [0, 0],
                                         tables__count = 1, weights__count = 0>(i, i, o, o, e)""",
            [3, 16],
        ),
        ("float[N, 6] x", "shipped.silu_and_mul(x)", ["N", 3]),
        ("float[] x, int64[K, 2] c", "shipped.roi_crop<pooled_h = 2>(x, c)", ["K", None, 2, 1]),
        ("float[9, L] x", "probes.windows<window = [4, 2]>(x)", [6, None, 8]),
        ("float[N] x", "probes.open_rows<rows = 1>(x)", [None, "N"]),
    ],
)
def test_shapes_are_inferred_on_symbols(inputs, node, shape):
    assert inferred(inputs, node) == shape


def test_a_rule_that_reads_a_symbol_as_a_number_gives_no_size():
    assert inferred("double[N] x", 'trainable.squared<how = "dim">(x)', "double") == [None]
    assert inferred("double[3] x", 'trainable.squared<how = "dim">(x)', "double") == [9]


def test_either_of_two_symbols_may_be_broadcast():
    session = session_of("""(float[N] a, float[M] b) => (float[?] y) {
        t = ext_tensor.elementwise_add(a, b)
        u = Neg(t)
        v = Neg(b)
        y = Concat<axis = 0>(u, v)
    }""")
    for a, b in (ROW, ROW[:1]), (ROW[:1], ROW):
        assert_equal(run(session, a, b), [-np.concatenate([a + b, b])])


def test_an_unknown_rank_is_not_taken_for_a_scalar():
    graph = """(float[] x) => (int64[?] shape) <float[] t> {
        t = ext_tensor.elementwise_add(x, x)
        shape = Shape(t)
    }"""
    assert_equal(run(graph, X), [np.int64([2, 3])])


def test_a_scalar_tensor_is_an_operand():
    graph = """(float16[2] x) => (float16[2] y) <float s = {0.5}> {
        y = ext_tensor.elementwise_mul(x, s)
    }"""
    assert_equal(run(graph, np.float16([2, 4])), [np.float16([1, 2])])


# ---- Refusals ------------------------------------------------------------------------------------

MISTAKES = {
    'prelu<mode = "chanel">(x, x)': "prelu: mode is 'chanel', but must be all, channel or element",
    "prelu<mode = 1>(x, x)": "prelu: mode is an int, but must be a string",
    'prelu<mdoe = "all">(x, x)': "prelu: no attribute is named 'mdoe'; is it mode?",
    'prelu<Mode = "all">(x, x)': "no attribute is named 'Mode'",
    'prelu<modes = "all">(x, x)': "no attribute is named 'modes'",
    'prelu<made = "all">(x, x)': "no attribute is named 'made'",
    'prelu<dataformat = "NHWC">(x, x)': "no attribute is named 'dataformat'",
    "prelu(x)": "prelu: the node's 1 inputs don't fit",
    "prelu(x, x, x)": "prelu: the node's 3 inputs don't fit",
    "prelu(x, x)": "prelu: alpha has",
    'elementwise_add<axis = "one">(x, x)': "axis holds 'one', which is not an int",
    "elementwise_add<axis = [0]>(x, x)": "axis must not be a list",
    "elementwise_add(x, i)": "elementwise_add: y is int64, but must be float32",
    "elementwise_add(x, s)": "y has ONNX's element type 8, which ext_tensor lacks",
    "sequence_pool(x, x)": "sequence_pool: offsets is float32, but must be int32 or int64",
    "sequence_pool_concat(x, i)": "sequence_pool_concat: the argument pool_types is missing",
    'sequence_pool_concat<pool_types = ["max"]>(x, i)': "write a list of strings",
    'sequence_pool_concat<pool_types = "max">(x, x, i)': "the node's 3 inputs don't fit",
    'sequence_pool_concat<pool_types = "max", xs__count = -1>(x, i)': "xs__count must be an int",
    'sequence_pool_concat<pool_types = "max", xs__count = 9>(x, i)': "2 inputs don't fit",
    "cast<dtype = 1>(x)": 'cast: dtype is a number, but must be a name, such as "float32"',
    'cast<dtype = "complex64">(x)': "cast: y would be complex64, which ONNX Runtime has no",
    "probes.total(x, x)": "must say how many of its inputs are bias, as the attribute bias__count",
    "shipped.add_rms_norm(x, x)": "add_rms_norm: x is written in place, which ONNX does not allow",
    "shipped.sgd_step<rate = 0.1>(x, x)": "sgd_step: params is written in place",
    "shipped.chunk<count = 3>(x)": "chunk: the node has 1 outputs, but the op gives 3",
    "shipped.silu_and_mul(x, i)": "silu_and_mul: the node's 2 inputs don't fit",
}


def graph_around(node, typed=True):
    node = node if "." in node.split("<")[0] else f"ext_tensor.{node}"
    body = f"y = {node}" if typed else f"t = {node} y = Identity(t)"
    return f"(float[6] x, int64[2] i, string[1] s) => (float[] y) {{ {body} }}"


@pytest.mark.parametrize(("node", "message"), MISTAKES.items())
def test_a_mistake_is_named_on_loading(node, message):
    with refused(Exception, message):
        session_of(graph_around(node))


@pytest.mark.parametrize(
    "node", ['prelu<mode = "chanel">(x, x)', "sequence_pool_concat(x, i)", "sequence_pool(x, x)"]
)
def test_a_mistake_is_named_where_the_graph_gives_no_type(node):
    with refused(Exception, MISTAKES[node]):
        session_of(graph_around(node, typed=False))


def test_an_optional_input_that_is_written_is_refused_if_it_is_there():
    with refused(Exception, "presence: written is written in place"):
        session_of("(float[6] x) => (int64[6] y) { y = probes.presence<written__count = 1>(x) }")


def test_a_complex_input_is_refused():
    with refused(Exception, "complex64", "elementwise_add"):
        session_of("(complex64[2] x) => (complex64[2] y) { y = ext_tensor.elementwise_add(x, x) }")


def test_a_required_output_needs_a_name():
    with refused(Exception, "positives: kept is not optional"):
        run('(float[6] x) => (float[?] y) { "", y = shipped.positives(x) }', ROW)


def test_a_list_of_outputs_is_counted_on_each_run():
    graph = (
        "(float[] x) => (float[] a, float[] b) { a, b = probes.total_grad<xs__count = 1>(x, x) }"
    )
    with refused(Exception, "total_grad: the node has 2 outputs, but the op gives 1"):
        run(graph, np.float32(1))


def test_a_run_that_fails_says_why_and_the_session_goes_on():
    session = session_of("""(int64[T] ids, float[V, H] table, float[K] w) => (float[T, H] y) {
        y = ext_tensor.emb_layernorm(ids, table, w, w)
    }""")
    with refused(Exception, "emb_layernorm: ids[0] holds 7", "tables[0] has 2 rows"):
        run(session, [0, 7], X, X[0])
    with refused(Exception, "emb_layernorm: scale has shape [6], but must be [H], and H is 3"):
        run(session, [0, 1], X, ROW)
    want = ops.emb_layernorm([np.int64([1, 0])], [X], X[0], X[0])
    assert_equal(run(session, [1, 0], X, X[0]), [want])


def test_a_mistake_on_symbols_is_told_in_their_names():
    with refused(Exception, "[rows, 3]"):
        inferred("float[rows, 3] x, float[4] y0", "ext_tensor.elementwise_add(x, y0)")


def test_a_rank_past_the_limit_is_refused():
    graph = "(float[] x) => (float[] y) { y = ext_tensor.elementwise_add(x, x) }"
    with refused(Exception, "rank 33", "limit is 32"):
        run(graph, np.ones((1,) * 33, np.float32))
