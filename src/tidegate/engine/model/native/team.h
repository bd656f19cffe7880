#include <stdint.h>

typedef void Task(const void *job, int64_t index);

// Runs the tasks from 0 to `count` on the team's threads, the caller's among them, and returns when all are
// done.
void run_tasks(Task *task, const void *job, int64_t count);
