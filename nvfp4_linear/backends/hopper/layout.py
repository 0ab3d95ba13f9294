"""The Hopper weight layouts: 64 x 64 atoms, in the order that a warpgroup's threads want them.

A matrix is int32 [N/64, K/64, 576], padded with zeros. An atom is 512 words of codes, then 64 of
scales. Thread 4q + t has words 4 thread to 4 thread + 3, which hold parts of rows 2q and 2q + 1.
WGMMA gives a thread rows r and r + 8; here they stand for neighbours, so their results are too.

For 16 bits, a word is the thread's share of one WGMMA, 16 columns wide, as four pairs of codes:

    word 4 thread + s      pair 0   row 2q       columns 16s + 2t, + 1      pair 2   8 columns on
                           pair 1   row 2q + 1   columns 16s + 2t, + 1      pair 3   8 columns on
    word 512 + 2q + s/2    | row 2q + 1, odd s | row 2q + 1, even | row 2q, odd | row 2q, even |

Each half of a word holds a code of every pair, with its bits s, e, f, m placed so that the pair is
one or two instructions from being two bfloat16s:

    bit    15  14  13  12  11  10   9   8   7   6   5   4   3   2   1   0
           s0  e2  f2  m2  e1  f1  m1  e0  f0  m0  s2* m3  s3  s1* e3  f3      * of the other half

Those scales are E5M3, which cuda/layout.py describes.

For FP8, a thread has the whole of block t in both rows, so that one table decodes 16 codes:

    word 4 thread + 2s + r     row 2q + r, columns 16t + 8s to 16t + 8s + 7
        nibble                 7  6  5  4  3  2  1  0
        magnitude of column    7  6  5  4  3  2  1  0
        sign of column         3  7  2  6  1  5  0  4       the top bit of the byte that it becomes
    16-bit half `thread` of the scales     | row 2q + 1 | row 2q |      E4M3, of normalized rows

WGMMA takes a thread's operands for other columns than these, so the quantizer moves X's to match.
"""

from nvfp4_linear.backends.cuda.layout import FP8_BITS, PAIR_BITS, Layout

ATOM = 64  # rows, and columns

A16_LAYOUT = Layout(
    height=ATOM,
    code_axes=("down q row across s half t", "down across q t s half row"),
    scale_axes=("down q row across word odd", "down across q word row odd"),
    axis_sizes={"q": 32, "row": 2, "s": 4, "half": 2, "t": 4, "word": 2, "odd": 2},
    code_bits=PAIR_BITS,
    scales_as_e5m3=True,
    pairs_gated_rows=True,
)
FP8_LAYOUT = Layout(
    height=ATOM,
    code_axes=("down q row across t s byte", "down across q t s row byte"),
    scale_axes=("down q row across t", "down across q t row"),
    axis_sizes={"q": 32, "row": 2, "t": 4, "s": 2, "byte": 4},
    code_bits=FP8_BITS,
    normalizes_rows=True,
    pairs_gated_rows=True,
)
CODE_WORDS, ATOM_WORDS, ATOM_BYTES = A16_LAYOUT.code_words, A16_LAYOUT.words, A16_LAYOUT.words * 4
