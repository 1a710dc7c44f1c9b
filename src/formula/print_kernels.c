/* Chooses the dtypes for which a program's GPU kernels are compiled, and prints their list.
 *
 * Each kernel takes nvcc a second or so, and three type variables have 64 combinations. So only the
 * usual ones get a kernel: one kind of 16-bit float, mixed with float32. For the rest, the runtime
 * casts to a kernel of float32 or float64. */
#include "program.h"

/* Up to KERNELS_PER_FLOAT combinations each with float16, with bfloat16 and with neither; and the
 * two that the runtime casts to. */
enum { KERNELS_PER_FLOAT = 4, MAX_KERNELS = 3 * KERNELS_PER_FLOAT + 2 };

typedef struct kernel {
  int computing;
  int dtypes[MAX_VALUES]; /* by value; 0 is EXT_NO_DTYPE */
} kernel;

typedef struct kernel_list {
  const program *p;
  kernel kernels[MAX_KERNELS];
  int count;
} kernel_list;

/* A *group* is the values that always have one dtype: that of a type variable, or of one tensor. */
enum { GROUP_COUNT = MAX_TYPE_VARIABLES + MAX_PARAMS };

/* A value's group, or NONE if no dtype is compiled in for it. Sets `dtypes` to those that it
 * allows. */
static int group_of(const signature *op, const value *v, dtype_set *dtypes) {
  const param *p = v->param;
  if (p) *dtypes = dtypes_of(op, p);
  if (p) return p->dtypes ? MAX_TYPE_VARIABLES + (int)(p - op->params) : p->variable;
  if (!v->node || v->node->op != DTYPE) return NONE;
  *dtypes = op->variables[v->node->index].dtypes;
  return v->node->index;
}

static void add_if_new(kernel_list *c, const kernel *made) {
  for (int i = 0; i < c->count; i++) {
    if (memcmp(&c->kernels[i], made, sizeof *made) == 0) return;
  }
  c->kernels[c->count++] = *made;
}

/* Reads `*number` as a mixed-radix number. Its lowest digit picks one of the dtypes, and is
 * removed. */
static int pick(dtype_set dtypes, int *number) {
  int count = __builtin_popcount(dtypes);
  for (int skipped = *number % count; skipped > 0; skipped--) dtypes &= dtypes - 1;
  *number /= count;
  return __builtin_ctz(dtypes);
}

/* The dtypes of a set that get kernels beside the float dtype `preferred`. Never float64: a call
 * that has such a tensor computes in it, and so takes the widest kernel. */
static dtype_set usual_among(dtype_set dtypes, int preferred) {
  dtype_set usual = dtypes & (1U << preferred | 1U << EXT_FLOAT32 | FLOAT8S);
  dtype_set narrow = dtypes & ~(1U << EXT_FLOAT64);
  return usual ? usual : narrow ? narrow : 1U << EXT_FLOAT32;
}

/* Adds combination `number` of the usual dtypes, in which later tensors vary first. */
static void add_usual(kernel_list *c, int preferred, int number) {
  const program *p = c->p;
  kernel made = {.computing = EXT_FLOAT32};
  int picked[GROUP_COUNT] = {0};
  for (int k = p->value_count - 1; k >= 0; k--) {
    dtype_set dtypes = 0;
    int group = group_of(p->g->op, &p->values[k], &dtypes);
    if (group == NONE) continue;
    if (!picked[group]) picked[group] = pick(usual_among(dtypes, preferred), &number);
    /* The dtype that T(x) rounds to is compiled in too. But a float32 kernel also stands in for
     * other dtypes, so it reads that one when it runs. */
    made.dtypes[k] = p->values[k].param || picked[group] < EXT_FLOAT32 ? picked[group] : 0;
  }
  add_if_new(c, &made);
}

/* The kernel that the runtime casts to, where no other fits. */
static void add_widest(kernel_list *c, int computing) {
  kernel made = {.computing = computing};
  for (int k = 0; k < c->p->value_count; k++) {
    const value *v = &c->p->values[k];
    if (!v->param) continue;
    dtype_set dtypes = dtypes_of(c->p->g->op, v->param);
    bool is_fixed = __builtin_popcount(dtypes) == 1 && dtypes != 1U << EXT_FLOAT64 &&
                    !same(v->role, "EXT_BROADCAST_OUTPUT");
    made.dtypes[k] = is_fixed ? __builtin_ctz(dtypes) : v->is_integer ? EXT_INT64 : computing;
  }
  add_if_new(c, &made);
}

int print_kernels(FILE *to, const program *p, int *count) {
  const signature *op = p->g->op;
  kernel_list *c = NEW(p->g->source, kernel_list, 1);
  c->p = p;
  bool may_be_double = false, must_be_double = false;
  for (const param *t = op->params; t < op->params + op->param_count; t++) {
    may_be_double |= is_tensor(t) && dtypes_of(op, t) >> EXT_FLOAT64 & 1;
    bool is_in_every_call = t->kind == PARAM_INPUT
                                ? !t->optional
                                : t->kind == PARAM_OUTPUT && !p->direction->is_gradient;
    must_be_double |= is_in_every_call && dtypes_of(op, t) == 1U << EXT_FLOAT64;
  }
  for (int preferred = EXT_FLOAT16; preferred <= EXT_FLOAT32 && !must_be_double; preferred++) {
    for (int number = 0; number < KERNELS_PER_FLOAT; number++) add_usual(c, preferred, number);
  }
  if (!must_be_double) add_widest(c, EXT_FLOAT32);
  if (may_be_double) add_widest(c, EXT_FLOAT64);

  const char *name = p->direction->name;
  for (int i = 0; i < c->count; i++) {
    const kernel *made = &c->kernels[i];
    int listed = p->value_count;
    while (listed > 1 && !made->dtypes[listed - 1]) listed--;
    fprintf(to, "#if %d %% PARTS == PART\nEXT_ROW_KERNEL(op_%s_kernel_%d, op_%s, %s", (*count)++,
            name, i, name, made->computing == EXT_FLOAT64 ? "double" : "float");
    for (int k = 0; k < listed; k++)
      fprintf(to, ", %s", dtype_constant(p->g->source, made->dtypes[k]));
    fputs(")\n#endif\n", to);
  }
  return c->count;
}
