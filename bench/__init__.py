"""The benchmark, which times each op beside its peers and the memory limit: `python -m bench`.

Words
-----
A *case* is one thing to time: an op on seeded data of one shape, layout and dtype, such as
"add channel f16". `--only REGEX` selects cases by name. Their tensors are too large to keep all at
once, so a case is listed as a `CaseMaker`: a function that builds it when its turn comes.

A *family* is a group of cases that share a table and a line of the summary, such as "pool".

A *peer* is another way to compute the same result: eager PyTorch, torch.compile, or an *external*
peer (JAX, ONNX Runtime or Liger). The *contestants* are our call and its peers.

The *limit* is the time that a case would take if it only had to read its inputs and write its
outputs, once each. Those are its *compulsory bytes*:

    limit = time of an empty launch + compulsory bytes / streaming rate of the memory

The launch time and the rate are measured on the spot. Two ratios then describe a case:
`over_limit` is ours / limit (lower is better), and `speedup` is best peer / ours (higher is).

How a case is measured
----------------------
1. Its `CaseMaker` draws the inputs from a newly seeded generator, so that they don't depend on
   which other cases run.
2. Our result is checked against a reference. A wrong one is reported as a failure, and not timed.
3. The contestants take turns for up to 25 rounds, and each one's median counts. On a GPU each call
   is a replayed CUDA graph, with a cold L2 cache. On a CPU it is timed by the wall clock.

Where the cost of calling is the point, or a CUDA graph can't capture the work, there is no `Case`
and no limit. Such a *wall-clock case* is a function that checks and times its own contestants.

Files
-----
    Measuring    __main__ (flags), sections (what runs, in which order), case (`Case`, `Data`),
                 measure (the limit; checking and timing a case), timing (the clocks), warm_up
    Output       report (Markdown), chart (SVG), compare (two saved results, side by side)
    An op's      pointwise, embeddings, pools, gradients, formulas and formula_case: given tensors,
    `Case`       each pairs our call with its peers and its reference
    Lists of     built_in_cases and formula_families (fixed shapes), sweep (random shapes), scaling
    cases        (1 MB to 10 GB), lookups, third_party, cores (instruction sets and thread counts)
    Wall-clock   calls, copies, sparse_step, serving (with onnx_sessions), llama (with llama_model),
    cases        builds
    External     xla (JAX), onnx_runtime, liger
    peers
    Sources      ops/ (for formulas), native/ (for calls), inline/ (for builds)

Adding a case
-------------
For a new shape of a built-in op, add a line to its family in built_in_cases.py, and try it with
`python -m bench --only "add bias f32"`:

    "add bias f32": lambda d: broadcast(d, "add", (65536, 1024), (1024,), F32),

For a new op, write a function that returns its `Case`, and a dict of names and `CaseMaker`s;
third_party.py is a short example of both. Then pass the dict to `measure_family` in
`DeviceBenchmark.run`, in sections.py. docs/performance.md has the results.
"""
