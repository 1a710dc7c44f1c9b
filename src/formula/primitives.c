/* The language's operators and functions: for each, how it is typed, its derivative, and its C.
 * Then the prelude, which defines more in terms of those. */
#include "graph.h"

/* Derivatives can use two products that formulas can't.
 *
 * `times(g, v)` is g * v, but 0 where g is 0. It is used where v may overflow although the true
 * gradient is finite: that of 1 / (1 + exp(-x)) at x = -100 would be 0 times infinity.
 * `scaled(g, v)` becomes `times` if v may overflow (it depends on something that GROWS_FAST), and
 * otherwise the cheaper g * v.
 *
 * An entry is {name, arity, typing, flags, derivatives, text}; see `primitive` in graph.h. */
/* clang-format off */
const primitive primitives[] = {
  [LITERAL] = {"", 0, SPECIAL_TYPING, INTERNAL},
  [ATTRIBUTE] = {"", 0, SPECIAL_TYPING, INTERNAL},
  [IS_PRESENT] = {"", 0, SPECIAL_TYPING, INTERNAL},
  [WIDTH] = {"", 0, SPECIAL_TYPING, INTERNAL},
  [DTYPE] = {"", 0, SPECIAL_TYPING, INTERNAL},
  [LOAD] = {"", 0, SPECIAL_TYPING, INTERNAL},
  [LOAD_GRADIENT] = {"", 0, SPECIAL_TYPING, INTERNAL},
  [IS_GRADIENT_PRESENT] = {"", 0, SPECIAL_TYPING, INTERNAL},
  [SAVED] = {"", 0, SPECIAL_TYPING, INTERNAL},
  [COLUMN] = {"", 0, SPECIAL_TYPING, INTERNAL, .text = "EXT_COLUMN"},
  [UNIFORM] = {"", 0, SPECIAL_TYPING, INTERNAL},

  [SUM] = {"sum", 1, ON_NUMBERS, 0, {{"g"}}},
  [ROW_MAX] = {"max", 1, ON_NUMBERS, 0, {{"g / sum(a < y ? 0.0 : 1.0)", "!(a < y)"}}},
  [ROW_MIN] = {"min", 1, ON_NUMBERS, 0, {{"g / sum(a > y ? 0.0 : 1.0)", "!(a > y)"}}},
  [ARGMAX] = {"argmax", 1, ON_NUMBERS, DISCONTINUOUS},
  [LOGSUMEXP] = {"logsumexp", 1, ON_REALS},
  [SECOND_RESULT] = {"", 1, SPECIAL_TYPING, INTERNAL},
  [LOG_OF_SUM] = {"", 1, SPECIAL_TYPING, INTERNAL, .text = "log($0)"},
  [ENTRY] = {"", 2, SPECIAL_TYPING, INTERNAL},
  [SATURATED] = {"", 2, ON_REALS, INTERNAL, .text = "EXT_SATURATED($0, $1)"},
  [COLUMN_AGAINST] = {"", 1, SPECIAL_TYPING, INTERNAL, .text = "EXT_COLUMN_AGAINST($0)"},
  [IS_COLUMN] = {"", 2, COMPARES, INTERNAL, .text = "(uint64_t)$0 < (uint64_t)$1"},

  [STOP_GRADIENT] = {"stop_gradient", 1, SPECIAL_TYPING},
  [SELECT] = {"?", 3, SPECIAL_TYPING, 0, {{0}, {"g", "a"}, {"g", "!a"}}, "$0 ? $1 : $2"},
  [AND] = {"&&", 2, ON_BOOLS, .text = "$0 & $1"}, /* with no branch, so that loops vectorise */
  [OR] = {"||", 2, ON_BOOLS, .text = "$0 | $1"},
  [NOT] = {"!", 1, ON_BOOLS},
  [IS_NONZERO] = {"", 1, COMPARES, INTERNAL, .text = "$0 != 0"},
  [TO_REAL] = {"", 1, SPECIAL_TYPING, INTERNAL},
  [TO_INTEGER] = {"", 1, SPECIAL_TYPING, INTERNAL},
  [ROUND] = {"", 2, SPECIAL_TYPING, INTERNAL, {{"g"}}, "ext_round_to($0, $1)"},
  [TRUNCATE] = {"", 2, SPECIAL_TYPING, INTERNAL | DISCONTINUOUS, .text = "ext_truncate_to($0, $1)"},
  [WRAP] = {"", 2, SPECIAL_TYPING, INTERNAL, .text = "ext_wrap_to($0, $1)"},

  [ADD] = {"+", 2, ON_NUMBERS, 0, {{"g"}, {"g"}}, .on_integers = "ext_add($0, $1)"},
  [SUBTRACT] = {"-", 2, ON_NUMBERS, 0, {{"g"}, {"-g"}}, .on_integers = "ext_sub($0, $1)"},
  [MULTIPLY] = {"*", 2, ON_NUMBERS, 0, {{"scaled(g, b)"}, {"scaled(g, a)"}}, .on_integers = "ext_mul($0, $1)"},
  [DIVIDE] = {"/", 2, ON_REALS, 0, {{"g / b"}, {"-scaled(g / b, y)"}}, .quick = "ext_quick_divide($0, $1)"},
  [NEGATE] = {"-", 1, ON_NUMBERS, 0, {{"-g"}}, .on_integers = "ext_sub(0, $0)"},
  [EQUAL] = {"==", 2, COMPARES, DISCONTINUOUS},
  [NOT_EQUAL] = {"!=", 2, COMPARES, DISCONTINUOUS},
  [POW] = {"pow", 2, ON_REALS, FROM_LIBM | GROWS_FAST, {{"times(g, b * pow(a, b - 1))", "b != 0"}, {"times(g, y * log(a))", "a != 0"}}},
  [SQRT] = {"sqrt", 1, ON_REALS, 0, {{"times(g, 0.5 / y)"}}},
  [RSQRT] = {"rsqrt", 1, ON_REALS, 0, {{"-0.5 * times(times(times(g, y), y), y)"}}, "ext_rsqrt($0)"},
  [EXP] = {"exp", 1, ON_REALS, FROM_LIBM | GROWS_FAST, {{"scaled(g, y)"}}, "ext_exp($0)", .quick = "ext_quick_exp($0)"},
  [TIMES] = {"times", 2, ON_REALS, INTERNAL, .text = "ext_times($0, $1)"},
  [SCALED] = {"scaled", 2, ON_REALS, INTERNAL},

  {"<", 2, COMPARES, DISCONTINUOUS}, {"<=", 2, COMPARES, DISCONTINUOUS}, {">", 2, COMPARES, DISCONTINUOUS}, {">=", 2, COMPARES, DISCONTINUOUS},
  {"&", 2, ON_INTEGERS}, {"|", 2, ON_INTEGERS}, {"^", 2, ON_INTEGERS}, {"~", 1, ON_INTEGERS},
  {"<<", 2, ON_INTEGERS, .text = "ext_shift_left($0, $1)"},
  {">>", 2, ON_INTEGERS, .text = "ext_shift_right($0, $1)"},
  {"%", 2, ON_NUMBERS, DISCONTINUOUS, {{"g"}, {"-g * trunc(a / b)"}}, "fmod($0, $1)", "ext_mod($0, $1)"},

  {"abs", 1, ON_NUMBERS, 0, {{"a < 0 ? -g : g", "a != 0"}}, "fabs($0)", "$0 < 0 ? ext_sub(0, $0) : $0"},
  {"max", 2, ON_NUMBERS, 0, {{"a == b ? 0.5 * g : g", "!(a < b)"}, {"a == b ? 0.5 * g : g", "!(a > b)"}},
   "ext_maximum($0, $1)", "ext_max($0, $1)"},
  {"min", 2, ON_NUMBERS, 0, {{"a == b ? 0.5 * g : g", "!(a > b)"}, {"a == b ? 0.5 * g : g", "!(a < b)"}},
   "ext_minimum($0, $1)", "ext_min($0, $1)"},
  {"clamp", 3, ON_NUMBERS, 0, {{"g", "a >= b && a <= c"}, {"g", "a < b && b < c"}, {"g", "a > c || c < b"}},
   "ext_minimum(ext_maximum($0, $1), $2)", "ext_min(ext_max($0, $1), $2)"},
  {"sigmoid", 1, ON_REALS, 0, {{"g * (y * (1 - y))"}}, "1 / (1 + ext_exp(-$0))",
   .quick = "ext_quick_divide(1, 1 + ext_quick_exp(-$0))"},
  {"softplus", 1, ON_REALS, FROM_LIBM, {{"g * sigmoid(a)"}}, "ext_maximum($0, 0) + @log1p(ext_exp(-fabs($0)))"},

  {"floor", 1, ON_REALS, DISCONTINUOUS}, {"ceil", 1, ON_REALS, DISCONTINUOUS}, {"trunc", 1, ON_REALS, DISCONTINUOUS},
  {"round", 1, ON_REALS, DISCONTINUOUS}, {"rint", 1, ON_REALS, DISCONTINUOUS},
  {"copysign", 2, ON_REALS, 0, {{"g * copysign(1, a) * copysign(1, b)", "a != 0"}}},
  {"fma", 3, ON_REALS, 0, {{"scaled(g, b)"}, {"scaled(g, a)"}, {"g"}}},

  {"exp2", 1, ON_REALS, FROM_LIBM | GROWS_FAST, {{"times(g, y * log(2))"}}},
  {"expm1", 1, ON_REALS, FROM_LIBM | GROWS_FAST, {{"times(g, exp(a))"}}},
  {"log", 1, ON_REALS, FROM_LIBM, {{"g / a"}}},
  {"log2", 1, ON_REALS, FROM_LIBM, {{"g / (a * log(2))"}}},
  {"log10", 1, ON_REALS, FROM_LIBM, {{"g / (a * log(10))"}}},
  {"log1p", 1, ON_REALS, FROM_LIBM, {{"g / (1 + a)"}}},
  {"cbrt", 1, ON_REALS, FROM_LIBM, {{"times(g, 1 / (3 * y * y))"}}},
  {"hypot", 2, ON_REALS, FROM_LIBM, {{"times(g, a / y)"}, {"times(g, b / y)"}}},
  {"sin", 1, ON_REALS, FROM_LIBM, {{"g * cos(a)"}}},
  {"cos", 1, ON_REALS, FROM_LIBM, {{"-g * sin(a)"}}},
  {"tan", 1, ON_REALS, FROM_LIBM, {{"g * (1 + y * y)"}}},
  {"asin", 1, ON_REALS, FROM_LIBM, {{"times(g, rsqrt((1 - a) * (1 + a)))"}}},
  {"acos", 1, ON_REALS, FROM_LIBM, {{"-times(g, rsqrt((1 - a) * (1 + a)))"}}},
  {"atan", 1, ON_REALS, FROM_LIBM, {{"g / (1 + a * a)"}}},
  {"atan2", 2, ON_REALS, FROM_LIBM, {{"times(g, b / hypot(a, b) / hypot(a, b))"}, {"-times(g, a / hypot(a, b) / hypot(a, b))"}}},
  {"sinh", 1, ON_REALS, FROM_LIBM | GROWS_FAST, {{"times(g, cosh(a))"}}},
  {"cosh", 1, ON_REALS, FROM_LIBM | GROWS_FAST, {{"times(g, sinh(a))"}}},
  {"tanh", 1, ON_REALS, FROM_LIBM, {{"g * (1 - y * y)"}}, .quick = "ext_quick_tanh($0)"},
  {"asinh", 1, ON_REALS, FROM_LIBM, {{"g / hypot(a, 1)"}}},
  {"acosh", 1, ON_REALS, FROM_LIBM, {{"times(g, rsqrt(a - 1) * rsqrt(a + 1))"}}},
  {"atanh", 1, ON_REALS, FROM_LIBM, {{"g / ((1 - a) * (1 + a))"}}},
  {"erf", 1, ON_REALS, FROM_LIBM, {{"g * (2 / sqrt(pi)) * exp(-a * a)"}}},
  {"erfc", 1, ON_REALS, FROM_LIBM, {{"g * (-2 / sqrt(pi)) * exp(-a * a)"}}},
  /* CUDA's lgamma of a float loses digits near its zeros. */
  {"lgamma", 1, ON_REALS, NO_DERIVATIVE_RULE, .text = "(real)lgamma((double)($0))"},
  {"tgamma", 1, ON_REALS, NO_DERIVATIVE_RULE},
};
/* clang-format on */

const int primitive_count = sizeof primitives / sizeof *primitives;

/* `width` here is the op's H, whatever that is called. In `var`, the deviations from the mean sum
 * to 0, so the gradient through the mean is 0 too, and stop_gradient saves computing it. */
const char prelude[] =
    "def mean(x) = sum(x) / width;"
    "def var(x) = mean(pow(x - stop_gradient(mean(x)), 2));"
    "def fabs(x) = abs(x * 1.0);"
    "def fmod(a, b) = a * 1.0 % b;"
    "def fmax(a, b) = a != a ? b : b != b ? a : max(a, b);"
    "def fmin(a, b) = a != a ? b : b != b ? a : min(a, b);"
    "def fdim(a, b) = max(a - b, 0.0);"
    "def nearbyint(x) = rint(x);"
    "def isnan(x) = x * 1.0 != x * 1.0;"
    "def isinf(x) = abs(x) == inf;"
    "def isfinite(x) = abs(x) < inf;"
    "def signbit(x) = copysign(1, x) < 0;";
