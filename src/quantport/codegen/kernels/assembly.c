/* A routine is all assembly, and follows the procedure call standard by itself. Each instruction
 * stands beside its meaning in C, which runs wherever the assembly cannot. */
#if QP_ASSEMBLY
#define QP_DO(assembly, meaning) __asm__(".syntax unified\n\t" assembly);
#if __has_attribute(no_stack_protector)
#define QP_ROUTINE __attribute__((naked, noinline, no_instrument_function, no_stack_protector)) static
#else
#define QP_ROUTINE __attribute__((naked, noinline, no_instrument_function)) static
#endif
#define QP_UNUSED __attribute__((unused))
#else
#define QP_DO(assembly, meaning) meaning;
#define QP_ROUTINE static
#define QP_UNUSED
#endif
#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "These kernels are little-endian. Compile the model for the target c."
#endif

#define QP_SAVE(t, slot) QP_DO("str " #t ", [sp, #4 * " #slot "]", stack[slot] = t)
#define QP_RESTORE(t, slot) QP_DO("ldr " #t ", [sp, #4 * " #slot "]", t = stack[slot])
