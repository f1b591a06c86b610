/* A span is a range of a layout's bytes, with the leaves laid end to end, each in C order. */
#ifndef TC_SPAN_H
#define TC_SPAN_H

#include "leaves.h"

/* tc_cut_at moves a position back by less than this. */
#define TC_CUT_BYTES 64

/* The last place, up to `position`, at which a span may begin or end. It splits no number. */
size_t tc_cut_at(const tc_layout *layout, size_t position);

/* The address of a span that is not empty, or NULL unless it lies in one contiguous leaf. */
char *tc_span_address(const tc_layout *layout, const tc_site *sites, size_t begin, size_t end);

/* These copy a span to and from flat memory, which is in native byte order. */
void tc_read_span(const tc_layout *layout, const tc_site *sites, size_t begin, size_t end,
                  char *flat);
void tc_write_span(const tc_layout *layout, const tc_site *sites, size_t begin, size_t end,
                   const char *flat);

#endif
