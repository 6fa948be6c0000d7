/* A template that firmware.py fills in. The addresses are RAM on QEMU's mps3-an547. */
ENTRY($run_function)
EXTERN($functions)
quantport_stack_top = $stack_top;

SECTIONS {
    .monitor 0 : { KEEP(*(.monitor.vectors)) KEEP(*(.monitor.text)) *monitor.o(.text* .rodata*) }

    /* The run function has pages to itself, so that the MPU can tell when control leaves it. */
    .run $flash : { *(.text.$run_function) }
    .text ALIGN(4096) : { *(.text*) }
    .rodata : { *(.rodata*) }
    .data : { *(.data* .bss* COMMON) }

    /DISCARD/ : { *(.ARM.exidx* .ARM.extab*) }
}
