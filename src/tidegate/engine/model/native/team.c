// A team of threads for jobs of some microseconds.
//
// OpenMP waits for every thread at each of a step's hundreds of jobs. So its threads must either spin, which
// is ruinous when another process wants a core, or sleep, and be slow to wake. Here a job waits only for the
// tasks that have begun: what an absent thread leaves is taken by the others.

#include "team.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#define MAX_THREADS 256
#define PATIENCE_NS 300000  // longer than Python takes between two jobs

static pthread_mutex_t one_job = PTHREAD_MUTEX_INITIALIZER, bedroom = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t alarm_clock = PTHREAD_COND_INITIALIZER;
static _Atomic int64_t threads = 1, sleepers, jobs_posted, tasks_left;
static Task *current_task;
static const void *current_job;

// Each thread begins with a run of tasks of its own, so that it reads memory in order. The low half of a
// share is its next task, and the high half its end.
static struct {
    _Alignas(64) _Atomic uint64_t range;
} shares[MAX_THREADS];

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

// A job cannot end while one of its tasks is claimed, so after a claim the current job is that task's.
static void take_tasks(int64_t thread) {
    for (int64_t other = 0; other < threads; other++) {
        _Atomic uint64_t *share = &shares[(thread + other) % threads].range;
        for (uint64_t range = *share; (uint32_t)range < range >> 32;) {
            if (!atomic_compare_exchange_weak(share, &range, range + 1)) continue;
            current_task(current_job, (uint32_t)range++);
            tasks_left--;
        }
    }
}

static void await_job(int64_t seen) {
    for (int64_t since_ns = now_ns(); now_ns() - since_ns < PATIENCE_NS; sched_yield())
        if (jobs_posted != seen) return;
    pthread_mutex_lock(&bedroom);
    for (sleepers++; jobs_posted == seen;) pthread_cond_wait(&alarm_clock, &bedroom);
    sleepers--;
    pthread_mutex_unlock(&bedroom);
}

static void *help(void *thread) {
    for (;;) {
        int64_t seen = jobs_posted;
        take_tasks((intptr_t)thread);
        await_job(seen);
    }
    return NULL;
}

void grow_team(int64_t wanted) {
    pthread_t helper;
    pthread_mutex_lock(&one_job);
    while (threads < wanted && threads < MAX_THREADS &&
           !pthread_create(&helper, NULL, help, (void *)(intptr_t)threads))
        threads++;
    pthread_mutex_unlock(&one_job);
}

void run_tasks(Task *task, const void *job, int64_t count) {
    if (count <= 1) {
        if (count) task(job, 0);
        return;
    }
    pthread_mutex_lock(&one_job);
    current_task = task, current_job = job, tasks_left = count;
    for (int64_t thread = 0; thread < threads; thread++)
        shares[thread].range = (count * (thread + 1) / threads) << 32 | count * thread / threads;
    jobs_posted++;
    if (sleepers) {
        pthread_mutex_lock(&bedroom);
        pthread_cond_broadcast(&alarm_clock);
        pthread_mutex_unlock(&bedroom);
    }
    take_tasks(0);
    for (int64_t since_ns = now_ns(); tasks_left;)
        if (now_ns() - since_ns > PATIENCE_NS)
            sched_yield();  // the thread that has the task may need this core
    pthread_mutex_unlock(&one_job);
}
