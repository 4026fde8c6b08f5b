/* Let Python's signal handlers run during a long call, so that Ctrl-C stops it.
 *
 * Generated code polls from any thread. Ten times a second, the calling thread takes the GIL and runs
 * the pending handlers. If one raises, every thread sees that at its next poll, and the call unwinds.
 * When the calling thread has finished its part of a parallel region, it keeps polling in join_threads.
 */
#include "dispatch.h"

#include <sched.h>
#include <signal.h>
#include <strings.h>
#include <time.h>
#include <unistd.h>

#ifndef CLOCK_MONOTONIC_COARSE
#define CLOCK_MONOTONIC_COARSE CLOCK_MONOTONIC
#endif

#define PERIOD_MS 100
#define SPIN_COUNT 10000 /* the GOMP_SPINCOUNT of runtime/loader.py */

static pthread_mutex_t join_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t worker_joined = PTHREAD_COND_INITIALIZER;
static long max_spinning_threads; /* more threads would spin on a core that a worker needs */

static void reset_join_lock(void) {
    pthread_mutex_init(&join_lock, NULL);
    pthread_cond_init(&worker_joined, NULL);
}

static long count_cores(void) {
#ifdef __linux__
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) == 0)
        return CPU_COUNT(&cores);
#endif
    return sysconf(_SC_NPROCESSORS_ONLN);
}

void init_signals(void) {
    const char *policy = getenv("OMP_WAIT_POLICY");
    max_spinning_threads = policy && !strcasecmp(policy, "passive") ? 0 : count_cores();
    pthread_atfork(NULL, NULL, reset_join_lock);
}

static int64_t read_milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

int poll_interrupt(po_call *call) {
    CallState *call_state = (CallState *)call;
    if (__atomic_load_n(&call_state->has_raised, __ATOMIC_RELAXED))
        return 1;
    if (!pthread_equal(pthread_self(), call_state->thread))
        return 0;
    int64_t now = read_milliseconds();
    if (now < call_state->next_poll_ms)
        return 0;
    if (call_state->next_poll_ms) {
        PyEval_RestoreThread(call_state->thread_state);
        __atomic_store_n(&call_state->has_raised, PyErr_CheckSignals() < 0, __ATOMIC_RELAXED);
        call_state->thread_state = PyEval_SaveThread();
    }
    call_state->next_poll_ms = now + PERIOD_MS;
    return call_state->has_raised;
}

static void pause_core(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool have_workers_joined(CallState *call_state, int thread_count) {
    return __atomic_load_n(&call_state->joined_workers, __ATOMIC_SEQ_CST) == thread_count - 1;
}

/* Returns when the last worker joins, or after PERIOD_MS. */
static void wait_for_workers(CallState *call_state, int thread_count) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_nsec += PERIOD_MS * 1000000L;
    deadline.tv_sec += deadline.tv_nsec / 1000000000L;
    deadline.tv_nsec %= 1000000000L;
    pthread_mutex_lock(&join_lock);
    __atomic_store_n(&call_state->is_sleeping, 1, __ATOMIC_SEQ_CST);
    if (!have_workers_joined(call_state, thread_count))
        pthread_cond_timedwait(&worker_joined, &join_lock, &deadline);
    __atomic_store_n(&call_state->is_sleeping, 0, __ATOMIC_SEQ_CST);
    pthread_mutex_unlock(&join_lock);
}

/* OpenMP's own barrier follows, so `call` outlives every worker's use of it here. */
void join_threads(po_call *call, int thread_count) {
    CallState *call_state = (CallState *)call;
    if (!pthread_equal(pthread_self(), call_state->thread)) {
        bool is_last = __atomic_add_fetch(&call_state->joined_workers, 1, __ATOMIC_SEQ_CST) == thread_count - 1;
        if (is_last && __atomic_load_n(&call_state->is_sleeping, __ATOMIC_SEQ_CST)) {
            pthread_mutex_lock(&join_lock);
            pthread_cond_broadcast(&worker_joined);
            pthread_mutex_unlock(&join_lock);
        }
        return;
    }
    int spin_count = thread_count <= max_spinning_threads ? SPIN_COUNT : 0;
    while (!have_workers_joined(call_state, thread_count)) {
        if (spin_count > 0) {
            spin_count--;
            pause_core();
        } else {
            poll_interrupt(call);
            wait_for_workers(call_state, thread_count);
        }
    }
    __atomic_store_n(&call_state->joined_workers, 0, __ATOMIC_RELAXED);
}

/* signal.signal also resets the action in the operating system. That would discard SA_RESTART, and any C handler
 * that another library has installed in front of Python's. */
PyObject *replace_signal_handler(PyObject *module, PyObject *args) {
    int signal_number;
    PyObject *handler;
    struct sigaction action;
    if (!PyArg_ParseTuple(args, "iO", &signal_number, &handler))
        return NULL;
    if (sigaction(signal_number, NULL, &action) < 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    PyObject *signal_module = PyImport_ImportModule("_signal");
    PyObject *previous = signal_module ? PyObject_CallMethod(signal_module, "signal", "O", args) : NULL;
    Py_XDECREF(signal_module);
    if (previous)
        sigaction(signal_number, &action, NULL);
    return previous;
}
