// Stored blocks to packed panels: the same fields and codes, in another order.
constexpr int kRunGroups = 8;  // transposed together

// Some bytes of each of kLanes rows, transposed so that a lane is an output.
class StoredRun {
 public:
  // What lies past the source's rows or its end is zeros.
  StoredRun(const PackJob& job, int first_row, size_t first_byte, int bytes) {
    const size_t row_bytes = StoredRowBytes(job.source_format, job.inputs), end = row_bytes * job.rows;
    const uint8_t* source = static_cast<const uint8_t*>(job.source);
    for (int at = 0; at < bytes + 4; at += sizeof(Words)) {
      Words square[kLanes];
      const size_t first = first_row * row_bytes + first_byte + at;
      if (first + (kLanes - 1) * row_bytes + sizeof(Words) <= end) {
        PREDICTOR_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = Load<Words>(source + first + i * row_bytes);
      } else {
        uint8_t padded[kLanes][sizeof(Words)] = {};
        for (size_t i = 0, from = first; i < kLanes && from < end; ++i, from += row_bytes)
          std::memcpy(padded[i], source + from, std::min(sizeof(Words), end - from));
        PREDICTOR_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = Load<Words>(padded[i]);
      }
      Transpose(square);
      PREDICTOR_UNROLL
      for (int i = 0; i < kLanes; ++i) words_[at / 4 + i] = square[i];
    }
  }

  PREDICTOR_INLINE Words Word(unsigned at) const {
    const unsigned shift = at % 4 * 8;
    return shift ? words_[at / 4] >> shift | words_[at / 4 + 1] << (32 - shift) : words_[at / 4];
  }

 private:
  Words words_[StoredRowBytes(Format::kInt8, kRunGroups* kGroup) / 4 + 1 + kLanes];
};

template <Format kFormat>
void PackBlocksOf(const PackJob& job, int panel) {
  constexpr Layout kLayout = LayoutOf(kFormat);
  constexpr int kRunSpans = kRunGroups / kLayout.span;
  const int spans = job.weight.groups / kLayout.span, stored = job.first_panel + panel;
  uint8_t *const all_fields = job.weight.Fields(stored, 0), *const all_codes = job.weight.Codes(stored, 0);
  for (size_t first = 0; first < static_cast<size_t>(spans); first += kRunSpans) {
    const int count = std::min<int>(kRunSpans, spans - first);
    for (int output = 0; output < kPanel; output += kLanes) {
      const StoredRun run(job, panel * kPanel + output, first * kLayout.block_bytes,
                          count * kLayout.block_bytes);
      uint8_t* fields = all_fields + first * FieldBytes(kFormat);
      uint8_t* codes = all_codes + first * kLayout.span * CodeBytes(kFormat) + output * 4;
      for (int span = 0; span < count; ++span, fields += FieldBytes(kFormat)) {
        const auto word = [&](int at) PREDICTOR_LAMBDA { return run.Word(span * kLayout.block_bytes + at); };
        const StoredBlock<kFormat, decltype(word)> block(word);
        for (int i = 0; i < kLayout.HalfFields(); ++i)
          Store(fields + HalfFieldAt(i) + 2 * output, __builtin_convertvector(block.HalfField(i), Shorts));
        for (int i = 0; i < kLayout.ByteFields(); ++i)
          Store(fields + ByteFieldAt(kFormat, i) + output, Narrow(Ints(block.ByteField(i) << 24) >> 24));
        for (int group = 0; group < kLayout.span; ++group, codes += CodeBytes(kFormat)) {
          if constexpr (kFormat == Format::kInt1) {
            Store(codes, word(2 + 4 * group));
          } else {
            Words quads[kQuads];
            PREDICTOR_UNROLL
            for (int quad = 0; quad < kQuads; ++quad) quads[quad] = block.Quad(group, quad);
            StoreQuads<kLayout.bits>(codes, quads);
          }
        }
      }
    }
    for (int group = 0; kFormat == Format::kInt1 && group < count * kLayout.span; ++group)
      ArrangeSigns(all_codes + (first * kLayout.span + group) * CodeBytes(kFormat));
  }
}

void PackBlocks(const PackJob& job, Team& team) {
  void (*pack)(const PackJob&, int) = nullptr;
  WithFormat(job.weight.format, [&](auto format) {
    if constexpr (LayoutOf(decltype(format)::value).block_bytes > 0)
      pack = PackBlocksOf<decltype(format)::value>;
  });
  team.ForEach(CeilDiv(job.rows, kPanel), [&](int panel) { pack(job, panel); });
}
