#define SHIFT 100
