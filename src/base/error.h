/* Reporting failures. A function that fails records a message with ext_fail, and returns its
 * status. Its callers may add context in front, so the user reads, for example, "my_op: x
 * is NULL". */
#pragma once

#include <ext_tensor.h>
#include <ext_tensor/shape.h>

enum { ERROR_CAPACITY = 1024 };

/* Keeps a function, and the code that leads to it, out of the way of a call that succeeds. */
#define COLD __attribute__((cold, noinline))

/* For the less common branch of a small function. Inlined, it would make every call
 * save registers. */
#define OUT_OF_LINE __attribute__((noinline))

/* NOLINTNEXTLINE(readability-redundant-declaration): it adds the attribute */
COLD ext_status ext_fail(ext_status status, const char *format, ...);

/* Records a failure in a function that returns a pointer. */
#define FAIL_NULL(...) (ext_fail(__VA_ARGS__), NULL)

/* Puts "<context>: " before this thread's latest message, and returns its status. */
COLD ext_status error_prefix(const char *context);

/* How many failures this thread has recorded. Its address also serves to identify the thread. */
extern _Thread_local unsigned error_count;

COLD ext_status error_null(const char *function, const char *argument);
COLD ext_status error_no_memory(size_t bytes);

/* Adds to `text`, ending it with "..." if it runs out of room. */
void text_append(ext_text *text, const char *format, ...) __attribute__((format(printf, 2, 3)));

ext_text text_of_dims(int ndim, const int64_t *dims); /* "[2, 3]" */
ext_text text_of_place(ext_place place);              /* "cpu" or "cuda:0" */
