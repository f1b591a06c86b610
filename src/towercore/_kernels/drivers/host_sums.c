/* A large all-reduce between hosts.
 *
 * The order of addition is the pairwise tree over the ranks, wherever they are. So a host, or a
 * band of consecutive hosts, may add up only the whole subtrees that it holds. Those partial sums
 * are called pieces.
 *
 * A chunk is cut into a row for each host. First the members of a host add up its pieces. Then the
 * leaders of four hosts share out the rows and add, those of four such bands do the same, and so
 * on, until each leader has the total of one row. Last, they gather the rows. Pieces are stored row
 * by row, so the rows that go to one leader are one message. */
#include "host_sums.h"

#include <string.h>

#include "span.h"

/* The bands that join in one step. With more there would be fewer steps, but more messages. */
#define RADIX 4

typedef struct job {
    const tc_rank_job *r;
    tc_link *link;
    int host;
    size_t chunk_bytes, chunk;
    size_t pitch; /* the room for one piece of one row */
} job;

typedef struct range {
    int first, end;
} range;

/* Where a row of the current chunk begins, in the tree's bytes. */
static size_t edge(const job *j, int row) {
    return tc_slice_edge(j->r, j->chunk_bytes, j->chunk, j->link->num_hosts, row);
}

/* The band of up to `width` hosts that a rank is in. */
static int band_of(const tc_link *link, int rank, int width) {
    return link->peers[rank].host / width;
}

/* The end of the largest subtree that begins at `first`, and lies within one band. */
static int piece_end(const tc_link *link, int first, int width) {
    int span = 1;
    for (; first % (2 * span) == 0 && first + span < link->size; span *= 2)
        for (int rank = first + span; rank < TC_MIN(first + 2 * span, link->size); rank++)
            if (band_of(link, rank, width) != band_of(link, first, width))
                return first + span;
    return TC_MIN(first + span, link->size);
}

/* The band's next piece, from rank `from` on. After the last, it is empty. */
static range next_piece(const tc_link *link, int from, int band, int width) {
    while (from < link->size && band_of(link, from, width) != band)
        from++;
    return (range){from, from < link->size ? piece_end(link, from, width) : from};
}

#define FOR_PIECES(p, link, band, width)                                                           \
    for (range p = next_piece(link, 0, band, width); p.first < p.end;                              \
         p = next_piece(link, p.end, band, width))

static size_t count_pieces(const tc_link *link, int band, int width) {
    size_t count = 0;
    FOR_PIECES(piece, link, band, width)
    count++;
    return count;
}

/* Whether any of these ranks has a weight. */
static bool takes_part(const tc_link *link, range ranks) {
    for (int rank = ranks.first; rank < ranks.end; rank++)
        if (link->ballots[rank].amount != 0)
            return true;
    return false;
}

/* The rows that a host holds, while its band has this width. */
static range rows_of(const job *j, int host, int width) {
    const int64_t num_rows = j->link->num_hosts, at = host % width;
    const int64_t count = TC_MIN(width, num_rows - (host - at));
    return (range){(int)(at * num_rows / count), (int)((at + 1) * num_rows / count)};
}

/* Adds the bytes `from` to `to` of this host's pieces. The members' buffers begin at `start`. */
static void add_members(const job *j, size_t start, size_t from, size_t to) {
    const tc_link *link = j->link;
    const size_t row_bytes = count_pieces(link, j->host, 1) * j->pitch;
    char *area = link->board;
    FOR_PIECES(piece, link, j->host, 1) {
        const bool has_own = piece.first <= link->rank && link->rank < piece.end &&
                             link->ballots[link->rank].amount != 0;
        for (int row = 0; row < link->num_hosts; row++) {
            const size_t begin = TC_MAX(from, edge(j, row)), end = TC_MIN(to, edge(j, row + 1));
            if (begin >= end)
                continue;
            for (int rank = piece.first; rank < piece.end; rank++)
                tc_terms(link)[rank] =
                    rank == link->rank || link->ballots[rank].amount == 0
                        ? NULL
                        : tc_shared_box(link, rank, TC_COMMON_IN) + (begin - start);
            char *flat = area + (size_t)row * row_bytes + (begin - edge(j, row));
            tc_add_up(j->r, &(tc_sum){begin, end, piece.first, piece.end - piece.first, has_own,
                                      false, false, true, flat});
        }
        area += j->pitch;
    }
}

/* Leaves this host's pieces of the chunk on the first half of the board. */
static tc_status add_in_host(const job *j) {
    tc_link *link = j->link;
    const tc_layout *layout = j->r->layout;
    const size_t last = edge(j, link->num_hosts), members = (size_t)link->num_members;
    if (members == 1) {
        add_members(j, 0, edge(j, 0), last);
        return TC_OK;
    }
    for (size_t begin = edge(j, 0), end; begin < last; begin = end) {
        end = TC_MIN(last, tc_cut_at(layout, begin + link->buffer_bytes));
        const size_t share = tc_ceil_div(end - begin, members), own = (size_t)link->member * share;
        const size_t from = tc_cut_at(layout, TC_MIN(end, begin + own));
        const size_t to = tc_cut_at(layout, TC_MIN(end, begin + own + share));
        char *box = tc_shared_box(link, link->rank, TC_OUT);
        tc_read_span(layout, j->r->source, begin, from, box);
        tc_read_span(layout, j->r->source, to, end, box + (to - begin));
        const tc_status status = tc_swap_in_host(link);
        if (status)
            return status;
        add_members(j, begin, from, to);
    }
    return tc_swap_in_host(link);
}

/* Sets the message for `host` to those of `rows` that are among `all`. The buffer has `all` from
 * the offset `start`. */
static void set_message(tc_messages *side, int host, range rows, range all, size_t start,
                        size_t row_bytes) {
    const int first = TC_MAX(rows.first, all.first), end = TC_MIN(rows.end, all.end);
    if (first < end) {
        side->counts[host] = (size_t)(end - first) * row_bytes;
        side->offsets[host] = start + (size_t)(first - all.first) * row_bytes;
    }
}

/* One step, in which the bands of `width` hosts join. It takes this leader's rows from `held`, and
 * writes its new ones to `sums`. */
static tc_status join_bands(const job *j, int width, char *held, char *sums) {
    tc_link *link = j->link;
    const int wide = RADIX * width, first_band = j->host / wide * RADIX;
    const range before = rows_of(j, j->host, width), after = rows_of(j, j->host, wide);
    size_t starts[RADIX + 1] = {0}, row_bytes[RADIX];
    for (int b = 0; b < RADIX; b++) {
        row_bytes[b] = count_pieces(link, first_band + b, width) * j->pitch;
        starts[b + 1] = starts[b] + (size_t)(after.end - after.first) * row_bytes[b];
    }
    memset(link->out.counts, 0, 4 * (size_t)link->size * sizeof(size_t));
    for (int host = first_band * width; host < TC_MIN(first_band * width + wide, link->num_hosts);
         host++) {
        const int b = host / width - first_band, own = j->host / width - first_band;
        set_message(&link->out, host, rows_of(j, host, wide), before, 0, row_bytes[own]);
        set_message(&link->in, host, rows_of(j, host, width), after, starts[b], row_bytes[b]);
    }
    char *outboxes = link->out.buffer;
    link->out.buffer = held;
    const tc_status status = tc_leaders_swap(link);
    link->out.buffer = outboxes;
    for (int row = after.first; !status && row < after.end; row++) {
        memset(tc_terms(link), 0, (size_t)link->size * sizeof(char *));
        for (int b = 0; b < RADIX; b++) {
            char *term = link->in.buffer + starts[b] + (size_t)(row - after.first) * row_bytes[b];
            FOR_PIECES(piece, link, first_band + b, width) {
                tc_terms(link)[piece.first] = takes_part(link, piece) ? term : NULL;
                term += j->pitch;
            }
        }
        FOR_PIECES(piece, link, j->host / wide, wide) {
            tc_add_up(j->r, &(tc_sum){edge(j, row), edge(j, row + 1), piece.first,
                                      piece.end - piece.first, false, wide >= link->num_hosts,
                                      false, true, sums});
            sums += j->pitch;
        }
    }
    return status;
}

/* The leaders join ever wider bands, and then gather all rows into `totals`. */
static tc_status add_between_hosts(const job *j, char *totals) {
    tc_link *link = j->link;
    tc_status status = TC_OK;
    for (int width = 1; !status && width < link->num_hosts; width *= RADIX) {
        const bool is_last = RADIX * width >= link->num_hosts;
        status = join_bands(j, width, width == 1 ? link->board : link->out.buffer,
                            is_last ? totals + (size_t)j->host * j->pitch : link->out.buffer);
    }
    for (int host = 0; host < link->num_hosts; host++)
        link->out.counts[host] = j->pitch;
    return status ? status : tc_leaders_gather(link, totals);
}

/* The most pieces that any one host has. */
static size_t most_pieces(const tc_link *link) {
    size_t *counts = memset(link->out.counts, 0, (size_t)link->num_hosts * sizeof(size_t));
    size_t most = 0;
    for (int rank = 0; rank < link->size; rank = piece_end(link, rank, 1)) {
        const size_t count = ++counts[link->peers[rank].host];
        most = TC_MAX(most, count);
    }
    return most;
}

tc_status tc_reduce_by_hosts(const tc_rank_job *r) {
    tc_link *link = r->link;
    const size_t num_rows = (size_t)link->num_hosts, total_bytes = tc_total_bytes(r->layout);
    const size_t lines = link->board_bytes / most_pieces(link) / num_rows / TC_LINE_BYTES;
    job j = {r, link, link->peers[link->rank].host, 0, 0, 0};
    j.chunk_bytes = (lines * TC_LINE_BYTES - TC_CUT_BYTES) * num_rows;
    for (; j.chunk * j.chunk_bytes < total_bytes; j.chunk++) {
        const size_t bytes = TC_MIN(j.chunk_bytes, total_bytes - j.chunk * j.chunk_bytes);
        j.pitch = tc_ceil_div(bytes, TC_LINE_BYTES * num_rows) * TC_LINE_BYTES + TC_CUT_BYTES;
        tc_status status = add_in_host(&j);
        char *totals = tc_next_board(link);
        if (!status && !link->member)
            status = add_between_hosts(&j, totals);
        if (status || (status = tc_swap_in_host(link)))
            return status;
        for (int row = 0; row < link->num_hosts; row++)
            tc_write_span(r->layout, r->target, edge(&j, row), edge(&j, row + 1),
                          totals + (size_t)row * j.pitch);
    }
    return TC_OK;
}
