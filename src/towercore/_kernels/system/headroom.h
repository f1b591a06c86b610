/* Tells whether this process is near a limit on its memory or threads. */
#ifndef TC_HEADROOM_H
#define TC_HEADROOM_H

#include <stdbool.h>

/* Whether RLIMIT_AS or RLIMIT_DATA is set, as by `ulimit -v` or `ulimit -d`. */
bool tc_has_memory_rlimit(void);

/* Whether this process can start `threads` more threads with default stacks, and is so far from any
 * limit that it still can a moment later, whatever its other threads do meanwhile. */
bool tc_has_ample_room(int threads);

#endif
