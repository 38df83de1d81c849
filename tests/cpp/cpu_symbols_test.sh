#!/bin/bash
# Usage: NM NAME OBJECT. The linker keeps one copy of each inline function. A shared one in the object of an
# instruction set could be that copy, and would crash a CPU that lacks the set.
set -euo pipefail
symbols=$("$1" --demangle --extern-only --defined-only "$3")
grep -q "harken::cpu::$2::kernel" <<<"$symbols"
# The second pattern is the first one mangled: nm gives up on deeply nested lambdas.
! grep -v -e "harken::cpu::$2::" -e "3cpu${#2}$2" -e __gxx_personality -e __clang_call_terminate -e asan <<<"$symbols"
