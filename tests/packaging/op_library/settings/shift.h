/* A header that is found only through the target's include folders. */
#define SHIFT 100
