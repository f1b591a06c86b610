/* The memory of a link, and where each box is in it. */
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "link.h"

/* A round of private messages carries about this much, in boxes that are still worth a message. */
#define ROUND_BYTES ((size_t)4 << 20)
#define MIN_MESSAGE_BYTES ((size_t)64 << 10)
#define MAX_MESSAGE_BYTES ((size_t)1 << 20)
#define MIN_BOARD_BYTES ((size_t)2 << 20)
/* Every agreement between hosts carries all notes, so together they stay within a few packets. */
#define ALL_NOTES_BYTES ((size_t)8 << 10)
#define MIN_NOTE_BYTES 16
#define MAX_NOTE_BYTES 384

/* The sizes that follow from the ranks' hosts. With one host there is no board, and so no bytes. */
typedef struct host_sizes {
    int num_hosts, max_members;
    size_t note_bytes, board_bytes, table_bytes;
} host_sizes;

/* Rounds up to a pair of cache lines, which the hardware may fetch together. */
static size_t whole_lines(size_t bytes) { return tc_ceil_div(bytes, 128) * 128; }

static host_sizes sizes_for(int size, const int *hosts) {
    host_sizes c = {0};
    for (int rank = 0; rank < size; rank++) {
        if (hosts[rank] < c.num_hosts)
            continue;
        int count = 0;
        for (int other = rank; other < size; other++)
            count += hosts[other] == hosts[rank];
        c.num_hosts++, c.max_members = TC_MAX(c.max_members, count);
    }
    if (c.num_hosts == 1)
        return c;
    c.note_bytes = ALL_NOTES_BYTES / (size_t)size / MIN_NOTE_BYTES * MIN_NOTE_BYTES;
    c.note_bytes = TC_MIN(TC_MAX(c.note_bytes, MIN_NOTE_BYTES), MAX_NOTE_BYTES);
    c.table_bytes = whole_lines((size_t)size * (sizeof(tc_ballot) + c.note_bytes));
    /* A reduction needs a few lines for each host, from each member. */
    const size_t least = 4 * TC_LINE_BYTES * (size_t)c.num_hosts * (size_t)c.max_members;
    c.board_bytes = TC_MAX(MIN_BOARD_BYTES, least);
    return c;
}

size_t tc_board_size(int size, const int *hosts) {
    const host_sizes c = sizes_for(size, hosts);
    return 2 * (c.board_bytes + c.table_bytes);
}

bool tc_populate(char *memory, size_t bytes) {
#ifdef MADV_POPULATE_WRITE
    /* The first write to a page would raise SIGBUS if /dev/shm were full. Old kernels refuse. */
    const size_t before = (uintptr_t)memory % (size_t)getpagesize();
    return madvise(memory - before, before + bytes, MADV_POPULATE_WRITE) == 0 || errno == EINVAL;
#else
    return (void)memory, (void)bytes, true;
#endif
}

bool tc_clear_area(char *area, size_t buffer_bytes) {
    if (!tc_populate(area, tc_area_bytes(buffer_bytes)))
        return false;
    tc_mail *mail = memset(area + 2 * buffer_bytes, 0, 2 * sizeof *mail);
    mail[0].posted.is_shared = mail[1].posted.is_shared = mail->relayed.is_shared = true;
    return true;
}

/* A counting sort, which also fills in the peers and the members. */
static void sort_by_host(tc_link *link, const int *hosts, char *const *areas) {
    size_t *next = link->out.counts;
    for (int rank = 0; rank < link->size; rank++)
        next[hosts[rank] + 1]++;
    for (int host = 1; host < link->num_hosts; host++)
        next[host] += next[host - 1];
    for (int rank = 0; rank < link->size; rank++) {
        link->peers[rank] = (tc_peer){.host = hosts[rank], .position = (int)next[hosts[rank]]++};
        link->by_host[link->peers[rank].position] = rank;
        link->member += hosts[rank] == hosts[link->rank] && rank < link->rank;
        link->num_members += hosts[rank] == hosts[link->rank];
    }
    link->members = link->by_host + link->peers[link->rank].position - link->member;
    for (int member = 0; member < link->num_members; member++) {
        tc_peer *peer = link->peers + link->members[member];
        peer->area = areas ? areas[member] : link->unshared;
        peer->distance = (member + link->num_members - link->member) % link->num_members;
    }
}

bool tc_link_attach(tc_link *link, const int *hosts, char *const *areas, size_t buffer_bytes,
                    char *board) {
    const size_t size = (size_t)link->size, area_bytes = tc_area_bytes(buffer_bytes);
    const host_sizes c = sizes_for(link->size, hosts);
    tc_link new = {link->rank, link->size, c.num_hosts, .carrier = link->carrier,
                   .owner = link->owner};
    new.buffer_bytes = buffer_bytes, new.board_bytes = c.board_bytes;
    new.note_bytes = c.num_hosts > 1 ? c.note_bytes : buffer_bytes;
    new.box_bytes = buffer_bytes / (size_t)c.max_members / TC_LINE_BYTES * TC_LINE_BYTES;
    /* The offsets of messages have to fit an int. */
    new.message_bytes = TC_MIN(TC_MAX(ROUND_BYTES / size, MIN_MESSAGE_BYTES), MAX_MESSAGE_BYTES);
    new.message_bytes = TC_MIN(new.message_bytes, INT_MAX / size) / TC_LINE_BYTES * TC_LINE_BYTES;
    /* A leader's part of a reduction may be twice the board. Unused pages cost nothing. */
    const size_t side_bytes =
        c.num_hosts > 1 ? whole_lines(TC_MAX(size * new.message_bytes, 2 * c.board_bytes)) : 0;
    const size_t room = TC_MAX(buffer_bytes, c.board_bytes / 2);
    const size_t word_bytes = whole_lines((size + 2) * TC_SCRATCH_WORDS * sizeof(void *));
    const size_t board_size = 2 * (c.board_bytes + c.table_bytes);
    new.peers = calloc(size, sizeof *new.peers);
    new.ballots = calloc(size, sizeof *new.ballots);
    new.by_host = calloc(size, sizeof *new.by_host);
    new.out.counts = calloc(4 * size + 1, sizeof(size_t));
    new.scratch = aligned_alloc(128, room + word_bytes + 2 * side_bytes);
    new.unshared = areas ? NULL : aligned_alloc(128, area_bytes + board_size);
    if (!(new.peers && new.ballots && new.by_host && new.out.counts && new.scratch &&
          (areas || new.unshared))) {
        tc_link_detach(&new);
        return false;
    }
    if (!areas)
        memset(new.unshared + 2 * buffer_bytes, 0, 2 * sizeof(tc_mail));
    new.board = areas ? board : new.unshared + area_bytes;
    new.words = new.scratch + room;
    size_t *counts = new.out.counts;
    new.out = (tc_messages){new.scratch + room + word_bytes, counts, counts + size};
    new.in = (tc_messages){new.out.buffer + side_bytes, counts + 2 * size, counts + 3 * size};
    sort_by_host(&new, hosts, areas);
    tc_link_detach(link);
    *link = new;
    return true;
}

void tc_link_detach(tc_link *link) {
    free(link->peers);
    free(link->ballots);
    free(link->by_host);
    free(link->out.counts);
    free(link->scratch);
    free(link->unshared);
}

/* If there are only two ranks, they trade buffers in each round. Each then writes the lines that it
 * has just read and still has in its cache, which is faster than taking back its own. */
static char *buffer_of(const tc_link *link, int rank, uint64_t round) {
    if (link->size == 2 && link->num_hosts == 1)
        return link->peers[((uint64_t)rank + round) % 2].area;
    return link->peers[rank].area + round % 2 * link->buffer_bytes;
}

char *tc_shared_box(const tc_link *link, int peer, tc_box box) {
    const int distance = link->peers[peer].distance;
    if (box == TC_OUT)
        return buffer_of(link, link->rank, link->round) + (size_t)distance * link->box_bytes;
    const size_t number = box == TC_IN ? (size_t)(link->num_members - distance) : 0;
    return buffer_of(link, peer, link->round - 1) + number * link->box_bytes;
}

char *tc_private_box(const tc_link *link, int peer, tc_box box) {
    if (link->peers[peer].area)
        return tc_shared_box(link, peer, box);
    return (box == TC_OUT ? link->out : link->in).buffer + (size_t)peer * link->message_bytes;
}

/* The board has two halves for boxes, and then two tables with each rank's ballot and note. */
char *tc_next_board(const tc_link *link) {
    return link->board + link->round % 2 * link->board_bytes;
}

char *tc_note_of(const tc_link *link, int peer, tc_box box) {
    if (link->num_hosts == 1)
        return tc_shared_box(link, peer, box);
    const size_t row_bytes = sizeof(tc_ballot) + link->note_bytes;
    const size_t half = (link->round - (box != TC_OUT)) % 2;
    char *table =
        link->board + 2 * link->board_bytes + half * whole_lines((size_t)link->size * row_bytes);
    return table + (size_t)link->peers[peer].position * row_bytes + sizeof(tc_ballot);
}
