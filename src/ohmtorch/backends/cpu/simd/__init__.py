"""SIMD types and operations for Numba kernels, as LLVM intrinsics.

A SIMD value has 16 lanes on every CPU. LLVM maps it to one AVX-512 register, two AVX2 registers or
four SSE or NEON registers.

| Module      | Contents                                                             |
|-------------|----------------------------------------------------------------------|
| `target`    | The instruction sets of the CPU that Numba compiles for              |
| `llvm`      | IR emitters for masks, gathers and scatters                          |
| `registers` | The operations of `tracing.ops` as IR, through operator overloading  |
| `lanes`     | The Numba types of SIMD values, and the intrinsics that kernels call |
| `shuffles`  | Intrinsics that move data across lanes: transposes and index lists   |

A function whose first parameter is `builder` runs at compile time and emits IR. Under
`@make_intrinsic`, kernels call it without that parameter.
"""
