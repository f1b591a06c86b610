/* Copies the leaves of one tree to those of another. Every pack, partition and copy ends here. */
#ifndef TC_TRANSFER_H
#define TC_TRANSFER_H

#include "leaves.h"

/* A leaf whose two sites are the same is left alone. Nothing else that is written may overlap. */
void tc_transfer(const tc_team *team, const tc_layout *layout, const tc_site *targets,
                 const tc_site *sources);

/* Writes the site of each leaf's spot, which starts `offsets[leaf]` values into the 1-D buffer
 * `buffer_of[leaf]`. A leaf whose buffer is negative has no spot. */
void tc_find_spots(const tc_layout *layout, const ptrdiff_t *buffer_of, const ptrdiff_t *offsets,
                   const tc_site *buffers, tc_site *spots);

/* Whether each value of a leaf is the same memory, read the same way, at both sites. */
bool tc_same_site(const tc_layout *layout, size_t leaf, tc_site a, tc_site b);

#endif
