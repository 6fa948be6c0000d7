#ifndef MPS2_AN386_H
#define MPS2_AN386_H

#include <stdint.h>

/* Counts up at 25 MHz, and wraps. */
uint32_t timer_ticks(void);

#endif
