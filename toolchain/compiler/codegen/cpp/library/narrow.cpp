// Products with one panel of weights that are stored as TC_STORED, which is narrower than float.
#include "tile.h"

namespace tc::kernels {

// One tile widens the weights in its registers. Several share one widened copy.
template <class Stored>
void multiply_narrow_panel(const Panel<float>& p, float* room) {
  if (p.b_stride) return run_tiles(p, STRIP_TILE<float, Stored>);
  if (p.rows <= TILE_ROWS) return run_tiles(p, TILES<float, Stored, VECTORS>);
  for (int64_t k = 0; k < p.depth * PANEL<float>; k += W) store(room + k, widened((const Stored*)p.b + k));
  Panel<float> wide = p;
  wide.b = room;
  multiply_panel(wide);
}

template void multiply_narrow_panel<TC_STORED>(const Panel<float>&, float*);

}  // namespace tc::kernels
