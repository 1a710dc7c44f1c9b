/* Checks that the declaration of `f_grad` fits that of `f`. They are tied by names: f_grad may take
 * f's inputs, attributes and outputs, and `y_grad` for an output y. It gives `x_grad` for an input
 * x. */
#include <string.h>

#include "declaration/op.h"
#include "declaration/scanner.h"

size_t gradient_stem(const char *name) {
  size_t length = strlen(name), ending = strlen("_grad");
  return length > ending && strcmp(name + length - ending, "_grad") == 0 ? length - ending : 0;
}

static const param *find(const ext_op *op, const char *name, size_t length) {
  int index = op_find_param(op, name, length);
  return index == NONE ? NULL : &op->params[index];
}

/* The param of `op` that a param of its gradient stands for. */
static const param *counterpart(const ext_op *op, const param *p) {
  const param *same = find(op, p->name, strlen(p->name));
  const param *stem = find(op, p->name, gradient_stem(p->name));
  if (p->kind == PARAM_OUTPUT) return stem && stem->kind == PARAM_INPUT ? stem : NULL;
  if (p->kind != PARAM_INPUT) return same && same->kind == p->kind ? same : NULL;
  if (same) return param_is_tensor(same) ? same : NULL;
  return stem && stem->kind == PARAM_OUTPUT ? stem : NULL;
}

static ext_status check_param(const ext_op *op, const param *p, const scanner *place) {
  const param *theirs = counterpart(op, p);
  if (!theirs) {
    return scan_fail(place,
                     p->kind == PARAM_OUTPUT ? "'%s' is not <input>_grad for an input of %s"
                     : p->kind == PARAM_INPUT
                         ? "'%s' is not an input, an output or <output>_grad of %s"
                         : "'%s' is not an attribute of %s, or has another type there",
                     p->name, op->name);
  }
  if (p->is_list != theirs->is_list) {
    return scan_fail(place, "'%s' must %sbe a list, as in %s", p->name, p->is_list ? "not " : "",
                     op->name);
  }
  if (p->mutated) return scan_fail(place, "a gradient can't have a 'mut' input");
  if ((theirs->nograd || theirs->saved) && strcmp(p->name, theirs->name) != 0) {
    return scan_fail(place, "there is no '%s', as %s declares '%s' %s", p->name, op->name,
                     theirs->name, theirs->saved ? "saved" : "nograd");
  }
  if (theirs->kind != PARAM_INPUT) return EXT_OK;
  if (theirs->optional && !p->optional)
    return scan_fail(place, "'%s' must be optional, as in %s", p->name, op->name);
  if (theirs->broadcast && !p->broadcast)
    return scan_fail(place, "'%s' must be 'broadcast', as '%s' is in %s", p->name, theirs->name,
                     op->name);
  if (theirs->shape_only && !p->shape_only)
    return scan_fail(place, "%s reads only the shape of '%s'", op->name, theirs->name);
  return EXT_OK;
}

ext_status declaration_check_gradient(const ext_op *gradient, const ext_op *op) {
  if (op->mutates)
    return ext_fail(EXT_RUNTIME_ERROR, "%s has a 'mut' input, so it can't have a gradient",
                    op->name);
  for (int i = 0; i < gradient->param_count; i++) {
    const param *p = &gradient->params[i];
    scanner place =
        p->kind == PARAM_INPUT    ? (scanner){.field = "inputs", .text = gradient->def.inputs}
        : p->kind == PARAM_OUTPUT ? (scanner){.field = "outputs", .text = gradient->def.outputs}
                                  : (scanner){.field = "attrs", .text = gradient->def.attrs};
    place.at = place.text + p->column;
    EXT_TRY(check_param(op, p, &place));
  }
  return EXT_OK;
}
