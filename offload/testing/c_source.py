"""A Program as a whole C file, for a bug report. It exits with 1 at the first thing that is wrong."""

import re
import shlex
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from .buffers import GUARD
from .program import Program
from .prototypes import PROTOTYPES
from .steps import as_block, indented


class Toolchain(NamedTuple):
    """What it takes to build a program for one runtime."""

    files: Sequence[str]
    compiler: str
    start_up: Sequence[str]
    constants: dict[str, int]


_EXPECT = r"""
#define EXPECT(condition) \
  do { if (!(condition)) { printf("line %d: expected %s\n", __LINE__, #condition); exit(1); } } while (0)

static int host;
"""
_BUFFERS = rf"""
/* `data` is on the device, and `expected` on the host. Both have `guard` more bytes on either side. */
struct buffer {{ const char *name; char *data, *expected; int device; }};

static struct buffer new_buffer(const char *name, char *memory, size_t size, size_t guard, int device)
{{
  char *expected = malloc(size);
  EXPECT(memory != NULL && expected != NULL);
  return (struct buffer){{name, memory + guard, expected + guard, device}};
}}

static void fill(struct buffer b, long start, long stop, unsigned seed)
{{
  for (long i = start; i < stop; i++)
    b.expected[i] = (((unsigned)i + 7919 * seed) * 2654435761u >> 24 & 0xFE) | (seed & 1);
  if (b.device == host)
    memcpy(b.data + start, b.expected + start, stop - start);
  else
    EXPECT(omp_target_memcpy(b.data + start, b.expected + start, stop - start, 0, 0, b.device, host) == 0);
}}

static void verify(struct buffer b, long start, long stop)
{{
  long size = stop - start, guard = {GUARD};
  char *actual = (char *)memset(malloc(size + 2 * guard), 0xA5, size + 2 * guard) + guard;
  for (long i = 0; i < size; i++)
    actual[i] = ~b.expected[start + i];
  if (b.device == host)
    memcpy(actual, b.data + start, size);
  else
    EXPECT(omp_target_memcpy(actual, b.data + start, size, 0, 0, host, b.device) == 0);
  for (long i = 0; i < guard; i++)
    EXPECT(actual[-1 - i] == (char)0xA5 && actual[size + i] == (char)0xA5);
  for (long i = start; i < stop; i++)
    if (actual[i - start] != b.expected[i]) {{
      printf("byte %ld of %s is %hhu, not %hhu\n", i, b.name, actual[i - start], b.expected[i]);
      exit(1);
    }}
  free(actual - guard);
}}
"""


def _command(program: Program, toolchain: Toolchain, stem: str) -> str:
    """The preload selects these very files. Without -fno-builtin, GCC answers some of the calls itself."""
    compiler = toolchain.compiler if "depobj" in program.needs else "cc"
    build = shlex.join([compiler, "-fopenmp", "-fno-builtin", f"{stem}.c", *toolchain.files, "-o", stem])
    return f"{build} && LD_PRELOAD={shlex.quote(':'.join(toolchain.files))} ./{stem}"


def _declarations(program: Program, toolchain: Toolchain) -> str:
    """The compiler at hand may be older than the runtime, or another vendor's."""
    routines = [name for name in program.needs if name in PROTOTYPES]
    lines = [
        PROTOTYPES[name].declaration(name) for name in routines if not PROTOTYPES[name].is_in_every_header
    ]
    for name in program.needs.keys() & toolchain.constants:
        lines += [f"#undef {name}", f"#define {name} ({toolchain.constants[name]})"]
    lines += [f"void {name}(void);" for name in toolchain.start_up]
    return "\n".join(["\n/* Not every omp.h has these. */", *lines, ""]) if lines else ""


def _main(program: Program, toolchain: Toolchain) -> str:
    lines = ["/* A program with a target region makes these calls unseen. */"] if toolchain.start_up else []
    lines += [f"{name}();" for name in toolchain.start_up]
    lines.append("host = omp_get_initial_device();")
    steps = [step.c for step in program.steps if step.c] + program.clean_up[::-1]
    if "taskwait" in program.needs:
        lines += ["#pragma omp parallel num_threads(3)", "#pragma omp single", as_block(steps)]
    else:
        lines += steps
    body = indented("\n".join([*lines, 'puts("passed");', "return 0;"]))
    return f"\nint main(void)\n{{\n{body}\n}}\n"


def c_source(program: Program, toolchain: Toolchain, rule_name: str, paragraphs: Sequence[str]) -> str:
    command = _command(program, toolchain, re.sub(r"\W", "_", rule_name))
    prose = [line for paragraph in paragraphs for line in (*textwrap.wrap(paragraph, 100), "")]
    comment = "".join(f"// {line}".rstrip() + "\n" for line in (*prose, command))
    headers = "".join(f"#include <{name}.h>\n" for name in ("omp", "stdio", "stdlib", "string", "unistd"))
    helpers = _EXPECT + (_BUFFERS if program.buffers else "")
    return f"{comment}\n{headers}{_declarations(program, toolchain)}{helpers}{_main(program, toolchain)}"
