// Reads a buffer as fast as this CPU can: the ceiling that a decode pass is measured against.
// Returns the xor of its 32-bit words. The size is a multiple of 256 bytes.
uint32_t ReadMemory(const uint8_t* data, size_t bytes, Team& team) {
  constexpr size_t kTaskBytes = 1 << 20;
  std::vector<uint32_t> results(CeilDiv(bytes, kTaskBytes));
  team.ForEach(static_cast<int>(results.size()), [&](int task) {
    const size_t start = task * kTaskBytes, end = std::min(bytes, start + kTaskBytes);
    Prefetcher ahead{reinterpret_cast<uintptr_t>(data) + start + kPrefetchBytes, 64};
    Words folded{};
    for (size_t at = start; at < end; at += 256) {
      ahead.Lines<kIntoL1>(4);  // the quicker way for a bare read
      PREDICTOR_UNROLL
      for (size_t offset = 0; offset < 256; offset += sizeof(Words))
        folded ^= Load<Words>(data + at + offset);
    }
    for (int lane = 0; lane < kLanes; ++lane) results[task] ^= folded[lane];
  });
  uint32_t total = 0;
  for (uint32_t result : results) total ^= result;
  return total;
}
