/* Plans and fills halos. Faces, edges and corners all go straight to their towers, so a fill is one
 * round of messages. After that, a block that is its own neighbour wraps around, and last the cells
 * past the array's edges are filled from the block's own. */
#include "halos.h"

#include <stdlib.h>

#include "strided.h"

enum { LOW, HIGH, NUM_SIDES };

static bool has_bit(uint64_t mask, int k) { return mask >> k & 1; }

static uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash + word + 1) * 0x9E3779B97F4A7C15u;
    hash = (hash ^ hash >> 32) * 0xD6E8FEB86659FD93u;
    return hash ^ hash >> 29;
}

/* A strided view of some cells of a block. */
typedef struct subarray {
    char *data;
    ptrdiff_t shape[TC_MAX_DIMS], strides[TC_MAX_DIMS];
} subarray;

static void take_whole(subarray *b, const tc_array *block) {
    b->data = block->data;
    tc_fill_strides(b->strides, block->strides, block->ndim, block->shape,
                    (ptrdiff_t)block->itemsize);
    for (int d = 0; d < block->ndim; d++)
        b->shape[d] = block->shape[d];
}

/* Keeps `length` layers along an axis, from number `first` on, and `step` layers apart. */
static void narrow(subarray *b, int axis, ptrdiff_t first, ptrdiff_t length, int step) {
    b->data = b->data ? b->data + first * b->strides[axis] : NULL;
    b->shape[axis] = length, b->strides[axis] *= step;
}

/* Selects the cells that are sent in a direction, or if `is_halo` those that are received from it.
 */
static void take_piece(subarray *b, const tc_halo_plan *plan, size_t leaf, const tc_array *block,
                       const tc_direction *way, bool is_halo) {
    take_whole(b, block);
    for (int k = 0; k < plan->num_axes; k++) {
        const tc_halo_axis *h = plan->axes + leaf * (size_t)plan->num_axes + k;
        const ptrdiff_t width = h->width, interior = block->shape[h->axis] - 2 * width;
        if (has_bit(way->sides[LOW], k))
            narrow(b, h->axis, is_halo ? 0 : width, width, 1);
        else if (has_bit(way->sides[HIGH], k))
            narrow(b, h->axis, interior + (is_halo ? width : 0), width, 1);
        else
            narrow(b, h->axis, width, interior, 1);
    }
}

static size_t bytes_in(const subarray *b, const tc_array *block) {
    size_t bytes = block->itemsize;
    for (int d = 0; d < block->ndim; d++)
        bytes *= (size_t)b->shape[d];
    return bytes;
}

/* Copies a subarray to `other` if `reading`, and otherwise from it. `strides` are those of `other`,
 * or NULL for C order. Returns the number of bytes. */
static size_t copy_subarray(const subarray *b, const tc_array *block, char *other,
                            const ptrdiff_t *strides, int swap_bytes, bool reading) {
    tc_strided copy;
    tc_begin_strided(&copy, reading ? other : b->data, reading ? b->data : other, block->itemsize,
                     swap_bytes, false);
    ptrdiff_t bytes = (ptrdiff_t)block->itemsize;
    bool is_one_run = other && !swap_bytes;
    for (int d = (copy.ndim = block->ndim) - 1; d >= 0; bytes *= b->shape[d--]) {
        const ptrdiff_t own = b->strides[d], its = strides ? strides[d] : bytes;
        copy.axes[d] = (tc_axis){b->shape[d], reading ? its : own, reading ? own : its};
        is_one_run &= b->shape[d] == 1 || (own == bytes && its == bytes);
    }
    if (bytes && is_one_run)
        tc_active->copy->run(copy.dst, copy.src, (size_t)bytes, false);
    else if (bytes)
        tc_copy_strided(&copy, 0, 1, 1);
    return (size_t)bytes;
}

/* Packs the messages if `reading`, and otherwise unpacks them. A partner sees this tower in the
 * opposite directions, so the pieces of its message come in reverse order. */
static void copy_pieces(const tc_halo_plan *plan, const tc_array *blocks, char *const *messages,
                        bool reading) {
    const tc_direction *ways = plan->directions;
    subarray b;
    for (int p = 0; p < plan->base.num_partners; ways += plan->base.partners[p++].num_sent) {
        char *flat = messages[p];
        const size_t count = plan->base.partners[p].num_sent;
        for (size_t leaf = 0; leaf < plan->num_leaves; leaf++) {
            for (size_t i = 0; i < count; i++) {
                take_piece(&b, plan, leaf, blocks + leaf, ways + (reading ? i : count - 1 - i),
                           !reading);
                flat +=
                    copy_subarray(&b, blocks + leaf, flat, NULL, blocks[leaf].swap_bytes, reading);
            }
        }
    }
}

/* Selects `length` layers across axis number k, starting `depth` layers in from one side. Along the
 * other axes they include the halos that the masks in `filled` name. */
static void take_layers(subarray *b, const tc_array *block, const tc_halo_axis *axes, int num_axes,
                        const uint64_t *filled, int k, int side, ptrdiff_t depth, ptrdiff_t length,
                        int step) {
    take_whole(b, block);
    for (int m = 0; m < num_axes; m++) {
        const int axis = axes[m].axis;
        const ptrdiff_t low = has_bit(filled[LOW], m) ? 0 : axes[m].width;
        const ptrdiff_t high = has_bit(filled[HIGH], m) ? 0 : axes[m].width;
        if (m != k)
            narrow(b, axis, low, block->shape[axis] - low - high, 1);
        else if (side == LOW)
            narrow(b, axis, depth, length, step);
        else
            narrow(b, axis, block->shape[axis] - 1 - depth, length, -step);
    }
}

/* Fills one halo from the block's own cells, or with a constant. A symmetric halo that is wider
 * than the interior is made by mirroring repeatedly. */
static void fill_side(const tc_array *block, const tc_halo_axis *axes, int num_axes,
                      const uint64_t *filled, int k, int side) {
    static const ptrdiff_t zero_strides[TC_MAX_DIMS];
    const tc_halo_axis *h = axes + k;
    const tc_boundary boundary = h->boundaries[side];
    const ptrdiff_t interior = block->shape[h->axis] - 2 * h->width;
    subarray halo, source;
    for (ptrdiff_t left = h->width, length; left && boundary != TC_KEEP; left -= length) {
        length = boundary == TC_SYMMETRIC ? TC_MIN(left, interior) : left;
        take_layers(&halo, block, axes, num_axes, filled, k, side, left - 1, length, -1);
        if (boundary == TC_CONSTANT) {
            copy_subarray(&halo, block, (char *)h->values[side], zero_strides,
                          h->values[side] ? block->swap_bytes : 0, false);
            continue;
        }
        take_layers(&source, block, axes, num_axes, filled, k, boundary == TC_WRAP ? !side : side,
                    left + (boundary == TC_REFLECT), length, boundary != TC_EDGE);
        copy_subarray(&halo, block, source.data, source.strides, 0, false);
    }
}

/* Fills the halos that no neighbour has. Axes that wrap come first, as if they were axis -1. The
 * others follow in ascending order, as in np.pad. */
static void fill_edges(const tc_halo_plan *plan, const tc_array *block, const tc_halo_axis *axes) {
    uint64_t filled[] = {plan->joined[LOW], plan->joined[HIGH]};
    for (int next_axis = -1; next_axis < block->ndim; next_axis++) {
        for (int k = 0; k < plan->num_axes; k++) {
            if (next_axis != (axes[k].boundaries[LOW] == TC_WRAP ? -1 : axes[k].axis))
                continue;
            for (int side = LOW; side < NUM_SIDES; side++) {
                if (!has_bit(filled[side], k))
                    fill_side(block, axes, plan->num_axes, filled, k, side);
                filled[side] |= (uint64_t)1 << k;
            }
        }
    }
}

static void pack(const tc_plan *plan, const tc_array *blocks, char *const *messages) {
    copy_pieces((const tc_halo_plan *)plan, blocks, messages, true);
}

static void unpack(const tc_plan *base, const tc_array *blocks, char *const *messages) {
    const tc_halo_plan *plan = (const tc_halo_plan *)base;
    copy_pieces(plan, blocks, messages, false);
    for (size_t leaf = 0; leaf < plan->num_leaves; leaf++)
        fill_edges(plan, blocks + leaf, plan->axes + leaf * (size_t)plan->num_axes);
}

/* Checks one leaf's arguments, and adds all that must be the same on other towers to a digest. */
static tc_status check_arguments(const tc_array *block, int num_axes, const tc_halo_axis *axes,
                                 int num_towers, uint64_t *digest) {
    size_t count;
    const tc_status status = tc_count(block, &count);
    if (status)
        return status;
    *digest = mix(mix(*digest, block->itemsize), (uint64_t)block->ndim);
    uint64_t seen = 0;
    for (const tc_halo_axis *h = axes; h < axes + num_axes; h++) {
        if (h->axis < 0 || h->axis >= block->ndim || has_bit(seen, h->axis) || h->width < 0 ||
            (unsigned)h->boundaries[LOW] > TC_CONSTANT || h->num_splits < 1 ||
            num_towers % h->num_splits)
            return TC_INVALID_ARGUMENT;
        seen |= (uint64_t)1 << h->axis;
        num_towers /= h->num_splits;
        *digest = mix(mix(*digest, (uint64_t)h->num_splits * TC_MAX_DIMS + (uint64_t)h->axis),
                      (uint64_t)h->boundaries[LOW] * 8 + h->boundaries[HIGH]);
        *digest = mix(*digest, (uint64_t)h->width);
    }
    return num_towers == 1 ? TC_OK : TC_INVALID_ARGUMENT;
}

/* Whether the interior of block number `at` is long enough for its neighbours' halos and its own
 * boundaries. protocol/halo_rules.py has the same rules, for the error messages. */
static bool has_room(const tc_halo_axis *h, int at, ptrdiff_t length) {
    if (h->width > length / 2)
        return false;
    ptrdiff_t least = h->num_splits > 1 || h->boundaries[LOW] == TC_WRAP ? h->width : 0;
    for (int side = LOW; h->width && side < NUM_SIDES; side++) {
        if (h->boundaries[side] == TC_EDGE || h->boundaries[side] == TC_SYMMETRIC)
            least = TC_MAX(least, 1);
        if (h->boundaries[side] == TC_REFLECT && at == (side == LOW ? 0 : h->num_splits - 1))
            least = h->width + 1;
    }
    return length - 2 * h->width >= least;
}

/* Of two blocks that touch, the first adds a hash of the face between them to the balance, and the
 * second takes it away. So the sum over all towers is 0 only if all faces fit. */
static void check_faces(const tc_array *block, size_t leaf, int num_axes, const tc_halo_axis *axes,
                        int position, tc_verdict *verdict) {
    for (int k = num_axes - 1, step = 1; k >= 0; step *= axes[k--].num_splits) {
        const int count = axes[k].num_splits, at = position / step % count;
        uint64_t face = mix(leaf, (uint64_t)k);
        for (int d = 0; d < block->ndim; d++)
            face = mix(face, d == axes[k].axis ? 0 : (uint64_t)block->shape[d]);
        verdict->balance += (at + 1 < count ? mix(face, (uint64_t)position) : 0) -
                            (at > 0 ? mix(face, (uint64_t)(position - step)) : 0);
        if (!has_room(axes + k, at, block->shape[axes[k].axis]))
            verdict->status = TC_SHAPE_MISMATCH;
    }
}

/* Lists the directions that extend `way` along the axes from number k on. The opposite directions
 * come in the reverse order, on which copy_pieces relies. `step` is the product of the numbers of
 * blocks along those axes. Returns the new count, and only counts if the plan has no list yet. */
static size_t list_directions(tc_halo_plan *plan, int k, int step, tc_direction way, size_t count) {
    if (k == plan->num_axes) {
        if ((way.sides[LOW] | way.sides[HIGH]) && plan->directions)
            plan->directions[count] = way;
        return count + ((way.sides[LOW] | way.sides[HIGH]) != 0);
    }
    const tc_halo_axis *h = plan->axes + k;
    step /= h->num_splits;
    const int at = way.tower / step % h->num_splits;
    for (int move = -1; move <= 1; move++) {
        const int to = tc_sender_to(at, -move, h->boundaries[LOW] == TC_WRAP, h->num_splits);
        if (move && (to < 0 || to == at || !h->width))
            continue;
        tc_direction next = way;
        next.tower += (to - at) * step;
        next.sides[move > 0] |= (uint64_t)(move != 0) << k;
        plan->joined[move > 0] |= (uint64_t)(move != 0) << k;
        count = list_directions(plan, k + 1, step, next, count);
    }
    return count;
}

static tc_status list_partners(tc_halo_plan *plan, int position, int size, const int *towers,
                               const tc_array *blocks) {
    const tc_direction start = {.tower = position};
    const size_t count = plan->num_leaves ? list_directions(plan, 0, size, start, 0) : 0;
    if (!count)
        return TC_OK;
    tc_direction *ways = plan->directions = malloc(count * (sizeof *ways + sizeof(tc_partner)));
    if (!ways)
        return TC_NO_MEMORY;
    list_directions(plan, 0, size, start, 0);
    /* This sort is stable, so each partner's directions keep their order. */
    for (size_t i = 1, at; i < count; i++) {
        const tc_direction way = ways[i];
        for (at = i; at && ways[at - 1].tower > way.tower; at--)
            ways[at] = ways[at - 1];
        ways[at] = way;
    }
    tc_partner *partner = plan->base.partners = (tc_partner *)(ways + count);
    subarray b;
    for (size_t i = 0; i < count; i++) {
        if (!i || ways[i].tower != ways[i - 1].tower) {
            partner = plan->base.partners + plan->base.num_partners++;
            *partner = (tc_partner){.tower = towers ? towers[ways[i].tower] : ways[i].tower};
        }
        for (size_t leaf = 0; leaf < plan->num_leaves; leaf++) {
            take_piece(&b, plan, leaf, blocks + leaf, ways + i, false);
            partner->sent_bytes += bytes_in(&b, blocks + leaf);
        }
        partner->num_received = ++partner->num_sent, partner->received_bytes = partner->sent_bytes;
    }
    return TC_OK;
}

tc_verdict tc_plan_halos(tc_halo_plan *plan, int position, int size, const int *towers,
                         size_t num_leaves, const tc_array *blocks, int num_axes,
                         const tc_halo_axis *axes) {
    *plan = (tc_halo_plan){{0, NULL, pack, unpack, 1}, num_leaves, num_axes, axes, {0}, NULL};
    tc_verdict verdict = {
        blocks && num_axes >= 0 && (axes || !num_axes) ? TC_OK : TC_INVALID_ARGUMENT, 0, 0};
    for (size_t leaf = 0; !verdict.status && leaf < num_leaves; leaf++) {
        const tc_halo_axis *own = axes + leaf * (size_t)num_axes;
        if (!(verdict.status =
                  check_arguments(blocks + leaf, num_axes, own, size, &verdict.digest)))
            check_faces(blocks + leaf, leaf, num_axes, own, position, &verdict);
    }
    if (!verdict.status)
        verdict.status = list_partners(plan, position, size, towers, blocks);
    return verdict;
}

void tc_close_halo_plan(tc_halo_plan *plan) {
    free(plan->directions);
    plan->directions = NULL;
}
