ENTRY(reset_handler)

MEMORY {
    FLASH (rx) : ORIGIN = 0x00000000, LENGTH = 4M
    RAM (rw) : ORIGIN = 0x20000000, LENGTH = 4M
    EXTERNAL (r) : ORIGIN = 0x21000000, LENGTH = 16M  /* stands in for a QSPI flash */
}

SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > FLASH
    .ARM.exidx : { *(.ARM.exidx*) } > FLASH
    .weights : { *(.weights) } > EXTERNAL

    .data : { __data_start = .; *(.data*) __data_end = .; } > RAM AT > FLASH
    __data_load = LOADADDR(.data);
    .bss (NOLOAD) : { __bss_start = .; *(.bss*) *(COMMON) __bss_end = .; } > RAM

    /* Only printf uses the heap, which grows from `end` towards the stack. */
    .heap_and_stack (NOLOAD) : ALIGN(8) { end = .; . += 32K; __stack_top = .; } > RAM
}
