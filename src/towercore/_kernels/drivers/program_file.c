/* The reader of saved streams. It checks every size and offset, so that the kernels need not. */
#include "program_file.h"

#include <string.h>

#define MAGIC "TCSTREAM"
#define HEADER_BYTES 24
/* The integer kernels' sums stay within 32 bits only if a column of int16 has at most this norm. */
#define MAX_INT16_NORM 46340

/* Each allocation begins with a cache line that links it into a list, for tc_free_program. */
typedef struct tc_owned {
    struct tc_owned *next;
} tc_owned;

enum { IN_LIST, IN_ARENA, IN_CONSTANTS };

/* After the first problem, every read gives zeros or NULL. */
typedef struct reader {
    const char *next, *end;
    tc_saved_program *program;
    tc_status status;
    const char *problem;
    tc_run *run;     /* the list that is being read */
    tc_graph *graph; /* and its graph, if it has one */
    char *constants;
    size_t num_constants, carried_room;
} reader;

static bool fail(reader *r, tc_status status, const char *problem) {
    if (r->status == TC_OK)
        r->status = status, r->problem = problem;
    return false;
}

static bool require(reader *r, bool condition, const char *problem) {
    return condition ? r->status == TC_OK : fail(r, TC_DAMAGED_FILE, problem);
}

static bool limit(reader *r, size_t count, size_t most, const char *problem) {
    return count <= most ? r->status == TC_OK : fail(r, TC_TOO_LARGE, problem);
}

static void *allocate(reader *r, size_t bytes) {
    const size_t rounded = (tc_ceil_div(bytes, TC_LINE_BYTES) + 1) * TC_LINE_BYTES;
    tc_owned *block = r->status == TC_OK ? aligned_alloc(TC_LINE_BYTES, rounded) : NULL;
    if (!block) {
        fail(r, TC_NO_MEMORY, "there is not enough memory for it");
        return NULL;
    }
    memset(block, 0, rounded);
    block->next = r->program->memory;
    r->program->memory = block;
    return (char *)block + TC_LINE_BYTES;
}

static const char *take(reader *r, size_t bytes) {
    const size_t left = (size_t)(r->end - r->next);
    if (!require(r, bytes <= left && -bytes % 8 <= left - bytes, "it ends too soon"))
        return NULL;
    const char *start = r->next;
    r->next += bytes + -bytes % 8;
    return start;
}

static size_t number(reader *r, size_t least, size_t most) {
    uint64_t word = 0;
    const char *at = take(r, sizeof word);
    if (at)
        memcpy(&word, at, sizeof word);
    return require(r, least <= word && word <= most, "a number is out of range") ? word : 0;
}

static size_t size_of_row(reader *r) {
    const size_t size = number(r, 1, SIZE_MAX);
    return limit(r, size, TC_MAX_ITEMS, "a row has more than 2^24 items") ? size : 0;
}

static void add_slot_items(reader *r, size_t count) {
    limit(r, r->program->slot_items += count, TC_MAX_SLOT_ITEMS,
          "one slot's values and state have more than 2^26 items");
}

static double real_number(reader *r) {
    double value = 0;
    const char *at = take(r, sizeof value);
    if (at)
        memcpy(&value, at, sizeof value);
    return value;
}

/* An array in the file, which must have so many bytes. One that `may_lack` is NULL if empty. */
static const char *array(reader *r, size_t bytes, bool may_lack) {
    const size_t found = number(r, 0, TC_MAX_FILE_BYTES);
    if (may_lack && !found)
        return NULL;
    return require(r, found == bytes, "an array has the wrong size") ? take(r, bytes) : NULL;
}

static void *kept_array(reader *r, size_t bytes) {
    const char *found = array(r, bytes, false);
    void *kept = found ? allocate(r, bytes) : NULL;
    return kept ? memcpy(kept, found, bytes) : NULL;
}

/* A count of things, each of which takes at least `bytes_each` of what is left of the file. */
static size_t count_of(reader *r, size_t bytes_each, size_t most) {
    return number(r, 0, TC_MIN(most, (size_t)(r->end - r->next) / bytes_each));
}

static size_t place_in_arena(reader *r, size_t size) {
    const size_t at = number(r, 0, r->graph->arena_size);
    return require(r, size <= r->graph->arena_size - at, "a value is outside the arena") ? at : 0;
}

/* Returns the position of an operand among the values. In the outer list, a target is a new value,
 * and any other operand an earlier one. In a graph, each operand is a value of its own. */
static size_t operand(reader *r, size_t position, bool is_target) {
    tc_run *run = r->run;
    const size_t place = r->graph ? number(r, IN_ARENA, is_target ? IN_ARENA : IN_CONSTANTS)
                                  : number(r, IN_LIST, IN_LIST);
    tc_value value = {.size = size_of_row(r), .made_by = position};
    value.itemsize = number(r, 4, r->graph ? 4 : 8);
    require(r, value.itemsize % 4 == 0, "a value has no known type");
    if (place == IN_ARENA) {
        value.is_in_arena = true;
        value.offset = place_in_arena(r, value.size) * sizeof(float);
    } else if (place == IN_CONSTANTS) {
        const size_t at = number(r, 0, r->num_constants);
        value.is_given = require(r, value.size <= r->num_constants - at, "a constant is missing");
        value.rows.data = value.is_given ? r->constants + at * sizeof(float) : NULL;
    } else if (is_target) {
        number(r, run->num_values, run->num_values);
        add_slot_items(r, value.size);
    } else {
        const size_t earlier = number(r, 0, run->num_values - 1);
        tc_value *found = run->values + earlier;
        require(r, found->size == value.size && found->itemsize == value.itemsize,
                "a value is read with another size than it was made with");
        found->last_read_by = position;
        return earlier;
    }
    value.last_read_by = position;
    run->values[run->num_values] = value;
    return run->num_values++;
}

static void carry(reader *r, tc_operation *op, size_t size, size_t itemsize) {
    tc_run *run = &r->program->run;
    add_slot_items(r, size);
    if (run->num_carried == r->carried_room) {
        tc_carried *more = allocate(r, (r->carried_room = 2 * r->carried_room + 8) * sizeof *more);
        if (more && run->num_carried)
            memcpy(more, run->carried, run->num_carried * sizeof *more);
        run->carried = more;
    }
    if (r->status != TC_OK)
        return;
    op->first_carried = run->num_carried - op->num_carried++;
    run->carried[run->num_carried++].bytes = size * itemsize;
}

/* Reads the format of some weights. Narrow formats go only with values of float32. */
static tc_format format_of(reader *r, size_t itemsize) {
    return (tc_format)number(r, 0, itemsize == 4 ? TC_NUM_FORMATS - 1 : 0);
}

static size_t depth_of(reader *r, tc_format format) {
    return number(r, 1, tc_is_integer(format) ? TC_MAX_INTEGER_DEPTH : TC_MAX_ITEMS);
}

static void check_norms(reader *r, const int16_t *weights, size_t depth, size_t cols) {
    enum { BLOCK = 64 }; /* columns at a time, so that whole cache lines are read */
    for (size_t first = 0; first < cols; first += BLOCK) {
        int64_t squares[BLOCK] = {0};
        for (size_t k = 0; k < depth; k++)
            for (size_t j = first; j < TC_MIN(cols, first + BLOCK); j++)
                squares[j - first] += weights[k * cols + j] * weights[k * cols + j];
        for (size_t j = 0; j < BLOCK; j++)
            require(r, squares[j] <= MAX_INT16_NORM * MAX_INT16_NORM,
                    "a column of int16 weights is too large for sums in 32 bits");
    }
}

static char *matrix_of(reader *r, tc_format format, size_t itemsize, size_t depth, size_t cols,
                       bool may_lack) {
    const char *found = array(r, depth * cols * tc_weight_size(format, itemsize), may_lack);
    if (found && format == TC_INT16_WEIGHTS)
        check_norms(r, (const int16_t *)found, depth, cols);
    return (char *)found;
}

static const float *scales_of(reader *r, tc_format format, size_t cols) {
    return (const float *)array(r, tc_is_integer(format) ? cols * sizeof(float) : 0, false);
}

static void read_product(reader *r, tc_detail *d, const tc_value *source, const tc_value *target) {
    const size_t vectors = d->product.vectors = number(r, 1, TC_MAX_ITEMS);
    const size_t stride = d->product.stride = number(r, 0, TC_MAX_ITEMS);
    const tc_activation activation = (tc_activation)number(r, TC_NO_ACTIVATION, TC_SIGMOID);
    tc_matrix m = {.itemsize = source->itemsize};
    m.format = format_of(r, m.itemsize);
    m.depth = depth_of(r, m.format);
    m.cols = number(r, 1, TC_MAX_ITEMS);
    m.data = matrix_of(r, m.format, m.itemsize, m.depth, m.cols, false);
    m.col = (ptrdiff_t)tc_weight_size(m.format, m.itemsize), m.row = (ptrdiff_t)m.cols * m.col;
    m.scales = scales_of(r, m.format, m.cols);
    m.bias = array(r, m.cols * m.itemsize, true);
    require(r, source->size == (vectors - 1) * stride + m.depth && target->size == vectors * m.cols,
            "a product does not fit its values");
    char *packed = r->status == TC_OK ? allocate(r, tc_packed_bytes(&m)) : NULL;
    if (packed)
        d->product.dense = tc_pack_dense(NULL, &m, packed);
    d->product.dense.activation = activation;
}

/* Returns NULL after a problem. */
static const tc_cell *read_cell(reader *r, size_t itemsize) {
    tc_cell c = {.itemsize = itemsize};
    tc_cell_parameters w = {0};
    c.kind = (tc_cell_kind)number(r, TC_BASIC_CELL, TC_GRU_BEFORE_CELL);
    c.uses_relu = number(r, 0, 1);
    c.format = format_of(r, itemsize);
    c.inputs = depth_of(r, c.format);
    c.outputs = depth_of(r, c.format);
    c.units = depth_of(r, c.format);
    c.forget_bias = real_number(r);
    c.cell_clip = real_number(r);
    c.projection_clip = real_number(r);
    tc_lay_out_cell(&c);
    const size_t gates = c.at.num_gates * c.units;
    w.kernel = matrix_of(r, c.format, itemsize, c.inputs, gates, false);
    w.kernel_scales = scales_of(r, c.format, gates);
    w.recurrent = matrix_of(r, c.format, itemsize, c.outputs, gates, false);
    w.recurrent_scales = scales_of(r, c.format, gates);
    w.projection = matrix_of(r, c.format, itemsize, c.units, c.outputs, true);
    w.projection_scales = scales_of(r, c.format, w.projection ? c.outputs : 0);
    w.bias = (char *)array(r, gates * itemsize, true);
    w.recurrent_bias = (char *)array(r, gates * itemsize, true);
    w.peepholes = (char *)array(r, 3 * c.units * itemsize, true);
    c.projected = w.projection != NULL, c.has_peepholes = w.peepholes != NULL;
    if (!require(r,
                 (c.projected || c.outputs == c.units) &&
                     (c.kind == TC_LSTM_CELL || !(c.projected || c.has_peepholes)),
                 "a cell's weights do not fit its kind"))
        return NULL;
    tc_lay_out_cell(&c);
    char *packed = allocate(r, tc_packed_size(&c, false) * itemsize);
    tc_cell *kept = allocate(r, sizeof c);
    if (!kept)
        return NULL;
    tc_pack_cell(NULL, &c, &w, false, packed);
    *kept = c;
    return kept;
}

static void read_gather(reader *r, tc_detail *d, const tc_value *const operands[3]) {
    const size_t count = d->gather.count = number(r, 1, TC_MAX_ITEMS);
    const tc_stretch *s = d->gather.stretches = kept_array(r, count * sizeof *s);
    size_t total = 0;
    for (size_t i = 0; i < count && r->status == TC_OK; i++) {
        const int64_t size = (int64_t)operands[s[i].is_other != 0]->size;
        const int64_t last = s[i].start + ((int64_t)s[i].count - 1) * s[i].stride;
        require(r,
                s[i].count > 0 && TC_MIN(s[i].start, last) >= 0 && TC_MAX(s[i].start, last) < size,
                "a copy reads outside its value");
        total += (size_t)s[i].count;
    }
    require(r, total == operands[2]->size, "a copy does not fill its value");
}

static void read_fold(reader *r, tc_operation *op, const tc_value *const operands[3]) {
    tc_taps *t = &op->detail.taps;
    t->is_maximum = number(r, 0, 1);
    const bool has_weights = number(r, 0, 1);
    t->rows = number(r, 1, TC_MAX_ITEMS);
    t->taps = number(r, 1, TC_MAX_ITEMS);
    t->width = number(r, 1, operands[0]->size);
    t->table = kept_array(r, t->rows * t->taps * sizeof *t->table);
    for (size_t i = 0; r->status == TC_OK && i < t->rows * t->taps; i++)
        require(r, t->table[i] < 0 || (size_t)t->table[i] <= operands[0]->size - t->width,
                "a sum reads outside its value");
    if (!require(r, t->rows * t->width == operands[2]->size, "a sum does not fill its value"))
        return;
    t->weight_step = operands[1]->size != t->taps * t->width;
    require(r, !has_weights || !t->weight_step || operands[1]->size == t->taps * operands[2]->size,
            "a sum's weights do not fit it");
    op->other = has_weights ? op->other : op->source;
}

static void read_inner_sequence(reader *r, tc_detail *d, const tc_value *const operands[3]) {
    const size_t steps = d->inner.steps = number(r, 1, TC_MAX_ITEMS);
    const size_t batch = d->inner.batch = number(r, 1, TC_MAX_ITEMS / TC_MAX(1, steps));
    d->inner.is_reversed = number(r, 0, 1);
    const tc_cell *cell = d->inner.cell = read_cell(r, sizeof(float));
    const size_t state = cell ? (1 + (cell->kind == TC_LSTM_CELL)) * batch * cell->units : 0;
    require(r,
            cell && !cell->projected && operands[0]->size == steps * batch * cell->inputs &&
                operands[1]->size == state &&
                operands[2]->size == steps * batch * cell->units + state,
            "a cell does not fit its values");
    /* The kernels keep a dozen rows of padded units for each row of this batch. */
    limit(r, cell ? batch * (cell->units + 32) : 0, TC_MAX_ITEMS / 4,
          "a recurrent node's batch, times 32 more than its units, is more than 2^22");
}

static bool is_written(const char *written, const tc_value *value, size_t first, size_t count) {
    return !value->is_in_arena ||
           !memchr(written + value->offset / sizeof(float) + first, 0, count);
}

static bool reads_only_written(const char *written, const tc_run *list, const tc_operation *op) {
    const tc_value *a = list->values + op->source, *b = list->values + op->other;
    const tc_detail *d = &op->detail;
    bool all = true;
    if (op->kind == TC_GATHER) {
        for (const tc_stretch *s = d->gather.stretches; s < d->gather.stretches + d->gather.count;
             s++)
            for (ptrdiff_t i = 0; i < s->count; i++)
                all &=
                    is_written(written, s->is_other ? b : a, (size_t)(s->start + i * s->stride), 1);
        return all;
    }
    if (op->kind == TC_PRODUCT) {
        for (size_t i = 0; i < d->product.vectors; i++)
            all &= is_written(written, a, i * d->product.stride, d->product.dense.product.depth);
        return all;
    }
    if (op->kind != TC_FOLD)
        return is_written(written, a, 0, a->size) && is_written(written, b, 0, b->size);
    for (size_t i = 0; i < d->taps.rows * d->taps.taps; i++)
        all &=
            d->taps.table[i] < 0 || is_written(written, a, (size_t)d->taps.table[i], d->taps.width);
    return all && (a == b || is_written(written, b, 0, b->size));
}

/* An arena starts with whatever was in its memory, such as another slot's values. So a step may
 * read only what it has written, and an operation may not read its own target. */
static void check_order(reader *r, const tc_operation *outer, size_t input_size,
                        size_t output_size) {
    const tc_graph *graph = outer->detail.graph;
    const tc_carried *states = r->program->run.carried;
    char *written = calloc(graph->arena_size, 1);
    if (!written) {
        fail(r, TC_NO_MEMORY, "there is not enough memory for it");
        return;
    }
    memset(written + graph->input_at, true, input_size);
    for (size_t i = 0; i < outer->num_carried; i++)
        memset(written + graph->states[i].before_at, true,
               states[outer->first_carried + i].bytes / sizeof(float));
    bool all = true;
    for (size_t i = 0; i < graph->list.num_operations; i++) {
        const tc_value *target = graph->list.values + graph->list.operations[i].target;
        memset(written + target->offset / sizeof(float), false, target->size);
        all &= reads_only_written(written, &graph->list, graph->list.operations + i);
        memset(written + target->offset / sizeof(float), true, target->size);
    }
    for (size_t i = 0; i < outer->num_carried; i++)
        all &= !memchr(written + graph->states[i].after_at, 0,
                       states[outer->first_carried + i].bytes / sizeof(float));
    require(r, all && !memchr(written + graph->output_at, 0, output_size),
            "a graph reads an item that it has not written");
    free(written);
}

static void read_list(reader *r, size_t input_size, size_t input_itemsize);

static void read_graph(reader *r, tc_operation *op, size_t input_size, size_t output_size) {
    tc_graph *graph = allocate(r, sizeof *graph);
    if (!graph)
        return;
    op->detail.graph = r->graph = graph;
    graph->arena_size = size_of_row(r);
    graph->input_at = place_in_arena(r, input_size);
    graph->output_at = place_in_arena(r, output_size);
    const size_t num_states = count_of(r, 24, TC_MAX_OPERATIONS);
    graph->states = allocate(r, num_states * sizeof *graph->states);
    for (size_t i = 0; i < num_states && r->status == TC_OK; i++) {
        const size_t size = number(r, 1, TC_MAX_ITEMS);
        graph->states[i].before_at = place_in_arena(r, size);
        graph->states[i].after_at = place_in_arena(r, size);
        carry(r, op, size, sizeof(float));
        graph->cost += 8 * size;
    }
    r->num_constants = number(r, 0, TC_MAX_ITEMS);
    r->constants = kept_array(r, r->num_constants * sizeof(float));
    r->run = &graph->list;
    read_list(r, 0, 0);
    for (size_t i = 0; i < graph->list.num_operations && r->status == TC_OK; i++)
        graph->cost += tc_cost_of_operation(&graph->list, graph->list.operations + i);
    r->run = &r->program->run, r->graph = NULL;
    if (r->status == TC_OK)
        check_order(r, op, input_size, output_size);
}

static bool is_allowed(size_t kind, bool is_in_graph) {
    if (kind == TC_PRODUCT || kind == TC_GATHER)
        return true;
    return is_in_graph ? kind == TC_MAP || kind == TC_FOLD || kind == TC_INNER_SEQUENCE
                       : kind == TC_CONVERT_ROWS || kind == TC_ADD_ROWS || kind == TC_LOOK_UP ||
                             kind == TC_CELL_FORWARD || kind == TC_GRAPH;
}

static void read_operation(reader *r, size_t position) {
    tc_operation *op = r->run->operations + position;
    tc_detail *d = &op->detail;
    op->kind = (tc_operation_kind)number(r, 0, TC_INNER_SEQUENCE);
    op->source = operand(r, position, false);
    op->other = operand(r, position, false);
    op->target = operand(r, position, true);
    const tc_value *a = r->run->values + op->source, *b = r->run->values + op->other;
    const tc_value *c = r->run->values + op->target, *const operands[3] = {a, b, c};
    const bool changes_type = op->kind == TC_CONVERT_ROWS || op->kind == TC_LOOK_UP;
    require(r, is_allowed(op->kind, r->graph != NULL), "an operation is out of place");
    if (!require(r,
                 b->itemsize == a->itemsize && (changes_type || c->itemsize == a->itemsize) &&
                     (op->kind < TC_GRAPH || a->itemsize == sizeof(float)),
                 "an operation's values are of the wrong types"))
        return;
    bool fits = true;
    if (op->kind == TC_CONVERT_ROWS) {
        fits = a->size == c->size && a->itemsize != c->itemsize;
    } else if (op->kind == TC_ADD_ROWS) {
        fits = a->size == c->size && b->size == c->size;
    } else if (op->kind == TC_MAP) {
        d->function = (tc_function)number(r, 0, TC_NUM_FUNCTIONS - 1);
        fits = (a->size == 1 || a->size == c->size) && (b->size == 1 || b->size == c->size);
    } else if (op->kind == TC_LOOK_UP) {
        const size_t num_ids = d->look_up.num_ids = number(r, 1, TC_MAX_FILE_BYTES);
        d->look_up.table = kept_array(r, num_ids * (c->size / a->size) * c->itemsize);
        fits = op->source == 0 && a->itemsize == sizeof(int64_t) && c->size % a->size == 0;
        r->program->num_ids = TC_MIN(r->program->num_ids ? r->program->num_ids : num_ids, num_ids);
    } else if (op->kind == TC_CELL_FORWARD) {
        const tc_cell *cell = d->cell_pass.cell = read_cell(r, a->itemsize);
        fits = cell && a == b && a->size == cell->inputs && c->size == cell->outputs;
        for (int part = 0; fits && part <= (cell->kind == TC_LSTM_CELL); part++)
            carry(r, op, part ? cell->units : cell->outputs, cell->itemsize);
    } else if (op->kind == TC_PRODUCT) {
        read_product(r, d, a, c);
    } else if (op->kind == TC_GATHER) {
        read_gather(r, d, operands);
    } else if (op->kind == TC_FOLD) {
        read_fold(r, op, operands);
    } else if (op->kind == TC_INNER_SEQUENCE) {
        read_inner_sequence(r, d, operands);
    } else {
        read_graph(r, op, a->size, c->size);
    }
    if (!require(r, fits, "an operation does not fit its values"))
        return;
    /* Every operation costs at least the writing of its target. A graph's own operations have been
     * counted already, so it adds only its arena. */
    r->program->step_cost +=
        8 * c->size +
        (op->kind == TC_GRAPH ? d->graph->arena_size : tc_cost_of_operation(r->run, op));
    limit(r, r->program->step_cost, TC_MAX_STEP_COST,
          "one slot's step takes more than 2^33 multiply-adds");
}

/* The outer list has an input, and begins and ends with the operations that move the state. */
static void read_list(reader *r, size_t input_size, size_t input_itemsize) {
    tc_run *run = r->run;
    const size_t count = count_of(r, 13 * 8, TC_MAX_OPERATIONS), is_outer = r->graph == NULL;
    run->operations = allocate(r, (count + 2) * sizeof *run->operations);
    run->values = allocate(r, (3 * count + 1) * sizeof *run->values);
    if (r->status != TC_OK)
        return;
    if (is_outer) {
        run->values[run->num_values++] = (tc_value){.size = input_size, .itemsize = input_itemsize};
        add_slot_items(r, input_size);
        run->operations[0].kind = TC_LOAD_STATE;
        run->operations[count + 1].kind = TC_STORE_STATE;
    }
    for (size_t i = 0; i < count && r->status == TC_OK; i++)
        read_operation(r, is_outer + i);
    run->num_operations = count + 2 * is_outer;
}

/* Python passes ids in any integer type, so they must not be read as floats too. */
static void check_use_of_ids(reader *r) {
    const tc_run *run = &r->program->run;
    for (size_t i = 1; r->program->num_ids && r->status == TC_OK && i + 1 < run->num_operations;
         i++) {
        const tc_operation *op = run->operations + i;
        require(r, op->kind == TC_LOOK_UP || (op->source && op->other), "ids are read as floats");
    }
}

/* The CRC-32 of zlib and of PNG. */
static uint32_t checksum(const char *bytes, size_t count) {
    uint32_t table[256], sum = UINT32_MAX;
    for (uint32_t byte = 0; byte < 256; byte++) {
        table[byte] = byte;
        for (int bit = 0; bit < 8; bit++)
            table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xedb88320 : 0);
    }
    for (size_t i = 0; i < count; i++)
        sum = sum >> 8 ^ table[(sum ^ (unsigned char)bytes[i]) & 255];
    return ~sum;
}

static void read_header(reader *r, const char *file, size_t bytes) {
    uint32_t fields[2] = {0}; /* the version and the checksum */
    if (!require(r, bytes >= HEADER_BYTES && !memcmp(file, MAGIC, 8),
                 "it does not start with " MAGIC))
        return;
    memcpy(fields, take(r, 16) + 8, sizeof fields);
    if (fields[0] > TC_FILE_VERSION)
        fail(r, TC_NEWER_FILE, "it was saved by a later version of towercore");
    limit(r, bytes, TC_MAX_FILE_BYTES, "it has more than 2 GiB");
    require(r, fields[0] > 0, "its version is 0");
    if (require(r, number(r, 0, SIZE_MAX) == bytes, "it has another length than it was saved with"))
        require(r, fields[1] == checksum(file + HEADER_BYTES, bytes - HEADER_BYTES),
                "its checksum is wrong");
}

tc_status tc_read_program(const char *file, size_t bytes, tc_saved_program *program,
                          const char **problem) {
    *program = (tc_saved_program){0};
    reader r = {.next = file, .end = file + bytes, .program = program, .run = &program->run};
    read_header(&r, file, bytes);
    const size_t input_size = size_of_row(&r), input_itemsize = number(&r, 4, 8);
    require(&r, input_itemsize % 4 == 0, "the input has no known type");
    read_list(&r, input_size, input_itemsize);
    check_use_of_ids(&r);
    program->num_outputs = count_of(&r, 8, program->run.num_values);
    require(&r, program->num_outputs > 0, "it has no output");
    program->outputs = allocate(&r, program->num_outputs * sizeof *program->outputs);
    for (size_t i = 0; i < program->num_outputs && r.status == TC_OK; i++) {
        tc_value *output = program->run.values +
                           (program->outputs[i] = number(&r, 1, program->run.num_values - 1));
        require(&r, !output->is_given, "an output is listed twice");
        require(&r, output->itemsize == program->run.values[program->outputs[0]].itemsize,
                "its outputs differ in dtype");
        output->is_given = true;
    }
    program->description_bytes = number(&r, 0, TC_MAX_FILE_BYTES);
    program->description_at = (size_t)(r.next - file);
    take(&r, program->description_bytes);
    if (require(&r, r.next == r.end, "it goes on after its end"))
        program->run.values[0].is_given = true;
    else
        tc_free_program(program);
    *problem = r.problem;
    return r.status;
}

void tc_free_program(tc_saved_program *program) {
    for (tc_owned *block = program->memory, *next; block; block = next) {
        next = block->next;
        free(block);
    }
    program->memory = NULL;
}
