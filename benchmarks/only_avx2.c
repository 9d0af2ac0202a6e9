/* Preloaded into a process, this hides AVX-512, VNNI and AMX from every library in it.
 *
 * ONEDNN_MAX_CPU_ISA and ATEN_CPU_CAPABILITY do not reach ONNX Runtime, MKL or FFmpeg. Here the
 * kernel makes each CPUID instruction fault, and the handler answers with fewer features.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#define BIT(n) (1u << (n))

static long allow_cpuid(int is_allowed) {
    return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed);
}

static void answer_cpuid(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    unsigned char *code = (unsigned char *)registers[REG_RIP];
    if (info->si_code != SI_KERNEL || code[0] != 0x0f || code[1] != 0xa2) {
        signal(number, SIG_DFL); /* a real fault, which now happens again */
        return;
    }
    unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
    allow_cpuid(1);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    allow_cpuid(0);
    if (leaf == 7 && subleaf == 0) {
        b &= ~(BIT(16) | BIT(17) | BIT(21) | BIT(26) | BIT(27) | BIT(28) | BIT(30) | BIT(31));
        c &= ~(BIT(1) | BIT(6) | BIT(8) | BIT(11) | BIT(12) | BIT(14));
        d &= ~(BIT(2) | BIT(3) | BIT(8) | BIT(22) | BIT(23) | BIT(24) | BIT(25));
    } else if (leaf == 7 && subleaf == 1) {
        a &= ~(BIT(4) | BIT(5) | BIT(21) | BIT(23));
        d = 0;
    }
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

static int real_sigaction(int number, const struct sigaction *action, struct sigaction *old) {
    return ((typeof(&sigaction))dlsym(RTLD_NEXT, "sigaction"))(number, action, old);
}

/* Python's faulthandler would otherwise replace the handler above. */
int sigaction(int number, const struct sigaction *action, struct sigaction *old) {
    return real_sigaction(number, number == SIGSEGV ? NULL : action, old);
}

__attribute__((constructor)) static void begin(void) {
    struct sigaction action = {.sa_sigaction = answer_cpuid, .sa_flags = SA_SIGINFO};
    if (real_sigaction(SIGSEGV, &action, NULL) || allow_cpuid(0)) {
        perror("this machine cannot imitate a CPU with only AVX2");
        exit(1);
    }
}
