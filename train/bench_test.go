package train_test

import (
	"testing"

	"github.com/sherd-ml/sherd/train"
)

// BenchmarkOverhead runs the step of the smallest workload, where recording costs as much as the kernels.
func BenchmarkOverhead(b *testing.B) {
	b.ReportAllocs()
	setup := train.DefaultOptions().Setup
	setup.Device = "cpu"
	result, err := train.Bench(train.BenchOptions{Setup: setup, Workload: "micro", Steps: b.N})
	if err != nil {
		b.Fatal(err)
	}
	b.ReportMetric(result.StepMillis*1e3, "µs/median-step")
}
