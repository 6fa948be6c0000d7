/* All that is particular to the board: start-up, a timer, and the C library's output and exit. */
#include "mps2-an386.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CPACR (*(volatile uint32_t *)0xe000ed88)
#define TIMER ((volatile struct { uint32_t control, value, reload; } *)0x40000000)
#define UART ((volatile struct { uint32_t data, state, control, interrupts, divider; } *)0x40004000)

enum { FPU_ACCESS = 0xf << 20, ENABLE = 1, TRANSMITTER_FULL = 1, CLOCK_HZ = 25000000 };
enum { SYS_EXIT = 0x18, APPLICATION_EXIT = 0x20026, RUN_TIME_ERROR = 0x20023 };

/* From the linker script. */
extern char __data_load[], __data_start[], __data_end[], __bss_start[], __bss_end[], __stack_top[];

int main(void);

uint32_t timer_ticks(void) { return ~TIMER->value; }

int _write(int file, const char *text, int length) {
    (void)file;
    for (int i = 0; i < length; i++) {
        while (UART->state & TRANSMITTER_FULL) {}
        UART->data = (uint8_t)text[i];
    }
    return length;
}

/* Semihosting asks QEMU, or a debugger, to end the run. */
void _exit(int status) {
    register uint32_t request __asm__("r0") = SYS_EXIT;
    register uint32_t reason __asm__("r1") = status ? RUN_TIME_ERROR : APPLICATION_EXIT;
    __asm__ volatile("bkpt 0xab" : "+r"(request) : "r"(reason) : "memory");
    for (;;) {}
}

void reset_handler(void) {
    CPACR |= FPU_ACCESS;
    __asm__ volatile("dsb; isb" ::: "memory");
    memcpy(__data_start, __data_load, __data_end - __data_start);
    memset(__bss_start, 0, __bss_end - __bss_start);

    TIMER->reload = UINT32_MAX;
    TIMER->control = ENABLE;
    UART->divider = CLOCK_HZ / 115200;
    UART->control = ENABLE;
    exit(main());
}

static void fault_handler(void) {
    fputs("fault\n", stderr);
    _exit(EXIT_FAILURE);
}

/* No interrupt is enabled, and so every fault arrives as a hard fault. */
__attribute__((section(".vectors"), used)) static const struct {
    void *stack;
    void (*reset)(void), (*nmi)(void), (*hard_fault)(void);
} vectors = {__stack_top, reset_handler, fault_handler, fault_handler};
