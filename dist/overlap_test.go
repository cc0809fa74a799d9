package dist_test

import (
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/comm"
	"github.com/sherd-ml/sherd/internal/plan"
)

// BenchmarkOverlap times a compiled step of two ranks, at full speed and over a transport slowed until communication
// takes half as long as that step. The cases take turns, and each counts its best time. The eager step, which waits
// for each collective, shows that the delay is real. The cases of prefetching have the small blocks.
func BenchmarkOverlap(b *testing.B) {
	b.Run("large", func(b *testing.B) { overlap(b, 384, 1024, 0) })
	b.Run("small", func(b *testing.B) { overlap(b, 128, 1024, 0) })
	b.Run("prefetch2", func(b *testing.B) { overlap(b, 128, 1024, 0, sherd.Prefetch(2)) })
	b.Run("prefetch4", func(b *testing.B) { overlap(b, 128, 1024, 0, sherd.Prefetch(4)) })
}

// BenchmarkSleepingBlocks is BenchmarkOverlap with tiny blocks that sleep instead, so it needs no idle cores. It shows
// what the schedule hides, but not what compute and communication cost each other.
func BenchmarkSleepingBlocks(b *testing.B) { overlap(b, 16, 2, 30*time.Millisecond) }

func overlap(b *testing.B, width, rows int, idle time.Duration, opts ...sherd.CompileOption) {
	const ranks, blocks = 2, 12
	for _, st := range []strategy{ddp, full, flat} {
		b.Run(st.name, func(b *testing.B) {
			// As a process, each rank would have a thread to spare for its collectives.
			defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(3 * ranks))
			check(job(ranks, sherd.Options{Threads: 1}, func(s *sherd.Session, world *dist.Group) {
				m, st := newTower(s, blocks, width), st
				for _, block := range m.Blocks {
					block.idle = idle
				}
				if st.name == "ddp" {
					st.policy.BucketBytes = m.blockBytes()
				}
				st.spread(world, m.units()...)
				step, f := m.stepper(s, compiled, rows, 1, opts...)
				eagerStep, _ := m.stepper(s, eager, rows, 1)
				timed := func(step func(), bytesPerSecond float64) float64 {
					check(world.Throttle(bytesPerSecond))
					check(world.Barrier())
					start := time.Now()
					step()
					return world.AllReduce(sherd.Scalar(s, time.Since(start).Seconds()), dist.Max).Item()
				}
				times := make([][]float64, 4)
				for range 2 {
					times[0] = append(times[0], timed(step, 0))
				}
				var delay float64
				for range b.N {
					// A delay that was set in a busy moment would be too long, so it follows the best time.
					delay = slices.Min(times[0]) / 2
					rate := float64(bytesMoved(f, ranks)) / delay
					times[0], times[1] = append(times[0], timed(step, 0)), append(times[1], timed(step, rate))
					times[2], times[3] = append(times[2], timed(eagerStep, 0)), append(times[3], timed(eagerStep, rate))
				}
				if world.Rank() == 0 {
					fast, slow := slices.Min(times[0]), slices.Min(times[1])
					b.ReportMetric(0, "ns/op")
					b.ReportMetric(1e3*fast, "ms-step")
					b.ReportMetric(1e3*delay, "ms-delay")
					b.ReportMetric(1e3*slow, "ms-slowed")
					b.ReportMetric(100*(1-(slow-fast)/delay), "%hidden")
					b.ReportMetric(1e3*(slices.Min(times[3])-slices.Min(times[2])), "ms-added-to-eager")
				}
			}))
		})
	}
}

func bytesMoved(f *sherd.Compiled, ranks int) (bytes int64) {
	for _, step := range bridge.Compiled(f).LastCall()[0].Plan.Plan.Steps {
		if c, ok := step.Kernel.(*plan.Collective); ok {
			bytes += comm.Bytes(c, ranks)
		}
	}
	return bytes
}
