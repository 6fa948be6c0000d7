/* Firmware for QEMU's mps3-an547 that reads, writes and calls on behalf of qemu.py, which talks
   to it through semihosting. It calls no library routine, so adds none to the model's flash. */
#include <stdint.h>

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define CPACR REGISTER(0xE000ED88)
#define CFSR REGISTER(0xE000ED28)
#define MPU_CTRL REGISTER(0xE000ED94)
#define MPU_RNR REGISTER(0xE000ED98)
#define MPU_RBAR REGISTER(0xE000ED9C)
#define MPU_RLAR REGISTER(0xE000EDA0)
#define COUNTER_CONTROL REGISTER(0x58100000)
#define COUNTER_LOW REGISTER(0x58100008)
#define COUNTER_HIGH REGISTER(0x5810000C)

#define MONITOR_STACK_TOP 0x21010000 /* apart from the model's stack, which is measured */
#define FILES ((uint32_t *)MONITOR_STACK_TOP) /* the handles of standard input and output */

enum { READ, WRITE, CALL, SET };       /* requests */
enum { RETURNED, CROSSED, FAULTED };   /* events */
enum { SYS_OPEN = 1, SYS_WRITE = 5, SYS_READ = 6, SYS_EXIT = 0x18, APPLICATION_EXIT = 0x20026 };
enum { ZONES = 3, NO_EXECUTE = 1, FETCH_DENIED = 1 };

static uint32_t semihost(uint32_t operation, const void *argument) {
    register uint32_t r0 __asm("r0") = operation;
    register const void *r1 __asm("r1") = argument;
    __asm volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

/* Ends the emulator when the other side has gone. */
static void transfer(uint32_t operation, uint32_t address, uint32_t size) {
    while (size) {
        uint32_t arguments[] = {FILES[operation == SYS_WRITE], address, size};
        uint32_t left = semihost(operation, arguments);
        if (left >= size) semihost(SYS_EXIT, (void *)APPLICATION_EXIT);
        address += size - left;
        size = left;
    }
}

static void send(uint32_t event, uint32_t value, uint32_t low, uint32_t high) {
    uint32_t message[] = {event, value, low, high};
    transfer(SYS_WRITE, (uint32_t)message, sizeof message);
}

/* Lets code run only in the MPU region that holds `pc`, so that leaving it traps. */
static int confine(uint32_t pc) {
    int found = 0;
    for (uint32_t zone = 0; zone < ZONES; zone++) {
        MPU_RNR = zone;
        int inside = pc >= (MPU_RBAR & ~31u) && pc <= (MPU_RLAR | 31u);
        MPU_RBAR = (MPU_RBAR & ~NO_EXECUTE) | !inside;
        found |= inside;
    }
    return found;
}

/* The counter stands still in here, so every trap adds the same few instructions to it. */
__attribute__((used)) void quantport_trap(const uint32_t *frame) {
    COUNTER_CONTROL = 0;
    uint32_t status = CFSR, pc = status == FETCH_DENIED ? frame[6] : 0;
    if (status == FETCH_DENIED && confine(pc)) {
        send(CROSSED, pc, COUNTER_LOW, COUNTER_HIGH);
    } else {
        send(FAULTED, status, 0, 0);
        semihost(SYS_EXIT, (void *)APPLICATION_EXIT);
    }
    CFSR = status;
    COUNTER_CONTROL = 1;
}

__attribute__((naked)) static void hard_fault(void) { __asm("mrs r0, psp\nb quantport_trap"); }

/* Calls `function(argument)` on the model's stack. */
uint32_t quantport_call(uint32_t argument, uint32_t function);
__asm(".pushsection .monitor.text, \"ax\"\n.thumb_func\nquantport_call:\n"
      "push {r4, lr}\n"
      "movw r2, #:lower16:quantport_stack_top\nmovt r2, #:upper16:quantport_stack_top\n"
      "msr psp, r2\nmrs r2, control\norr r2, r2, #2\nmsr control, r2\nisb\n"
      "blx r1\n"
      "mrs r2, control\nbic r2, r2, #2\nmsr control, r2\nisb\n"
      "pop {r4, pc}\n.popsection");

static void serve(void) {
    CPACR = 0xF << 20; /* enables the FPU and Helium */
    FILES[0] = semihost(SYS_OPEN, (uint32_t[]){(uint32_t) ":tt", 0, 3});
    FILES[1] = semihost(SYS_OPEN, (uint32_t[]){(uint32_t) ":tt", 4, 3});
    for (;;) {
        struct { uint32_t kind, address, value; } request;
        transfer(SYS_READ, (uint32_t)&request, sizeof request);
        if (request.kind == READ) transfer(SYS_WRITE, request.address, request.value);
        if (request.kind == WRITE) transfer(SYS_READ, request.address, request.value);
        if (request.kind == CALL) send(RETURNED, quantport_call(request.value, request.address), 0, 0);
        if (request.kind == SET) REGISTER(request.address) = request.value;
    }
}

/* Faults that are not enabled escalate to HardFault, which runs with the MPU off. */
__attribute__((section(".monitor.vectors"), used)) static void (*const vectors[])(void) = {
    (void (*)(void))MONITOR_STACK_TOP, serve, hard_fault, hard_fault};
