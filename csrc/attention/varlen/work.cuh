// An item of the backward: one strip of one own head.
#pragma once

// An item as its consumers get it. One without lines tells them that none is left.
struct Work {
  int head;
  int first_line, lines;
  int streamed_end;
  int halves;
  int bad;
  int document, document_begin;
};
