/* Packs and unpacks the messages of a plan of ghosts. A message has one partner's rows of the first
 * leaf, then those of the second, and so on. */
#include "ghosts.h"

#include "rows.h"

static void pack(const tc_plan *base, const tc_array *leaves, char *const *messages) {
    const tc_ghost_plan *plan = (const tc_ghost_plan *)base;
    const ptrdiff_t *rows = plan->sent;
    for (int p = 0; p < base->num_partners; rows += base->partners[p++].num_sent) {
        const size_t count = base->partners[p].num_sent;
        char *flat = messages[p];
        for (const tc_array *a = leaves; a < leaves + plan->num_leaves; a++) {
            tc_read_rows(a, rows, count, flat);
            flat += count * tc_row_bytes(a);
        }
    }
}

static void unpack(const tc_plan *base, const tc_array *leaves, char *const *messages) {
    const tc_ghost_plan *plan = (const tc_ghost_plan *)base;
    const ptrdiff_t *rows = plan->received;
    for (int p = 0; p < base->num_partners; rows += base->partners[p++].num_received) {
        const size_t count = base->partners[p].num_received;
        char *flat = messages[p];
        for (size_t leaf = 0; leaf < plan->num_leaves; leaf++) {
            if (!plan->dtypes)
                tc_write_rows(leaves + leaf, rows, count, flat);
            else
                tc_add_to_rows(leaves + leaf, (tc_dtype)plan->dtypes[leaf], rows, count, flat);
            flat += count * tc_row_bytes(leaves + leaf);
        }
    }
}

tc_ghost_plan tc_plan_ghosts(int num_partners, tc_partner *partners, size_t num_leaves,
                             const ptrdiff_t *sent, const ptrdiff_t *received,
                             const ptrdiff_t *dtypes) {
    return (tc_ghost_plan){
        {num_partners, partners, pack, unpack, 1}, num_leaves, sent, received, dtypes};
}
