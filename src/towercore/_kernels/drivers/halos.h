/* The exchange of halos between the blocks of a grid, for calls from C and from Python. */
#ifndef TC_HALOS_H
#define TC_HALOS_H

#include "roster.h"

/* `calls` has one for each tower of this process, with the block as its `output`. Nothing is
 * written unless the arguments of all towers are right, and fit each other. */
tc_status tc_exchange_halos(const tc_team *team, const tc_roster *roster, tc_record record,
                            const tc_call *calls);

#endif
