package models

import (
	"math"
	"testing"
)

func TestDrawsFollowTemperatureAndTopP(t *testing.T) {
	var logits []float32
	for _, p := range []float64{0.1, 0.5, 0, 0.15, 0.25} {
		logits = append(logits, float32(math.Log(p)+7))
	}
	for _, c := range []struct {
		temperature, topP float64
		want              [5]float64
	}{
		{0, 0, [5]float64{0, 1, 0, 0, 0}},
		{1e-30, 0, [5]float64{0, 1, 0, 0, 0}},
		{1, 0, [5]float64{0.1, 0.5, 0, 0.15, 0.25}},
		{0.5, 1, [5]float64{0.01 / 0.345, 0.25 / 0.345, 0, 0.0225 / 0.345, 0.0625 / 0.345}},
		{1, 1e-20, [5]float64{0, 1, 0, 0, 0}},
		{1, 0.7, [5]float64{0, 2.0 / 3, 0, 0, 1.0 / 3}},
		{1, 0.8, [5]float64{0, 0.5 / 0.9, 0, 0.15 / 0.9, 0.25 / 0.9}},
		{0.5, 0.8, [5]float64{0, 0.8, 0, 0, 0.2}},
	} {
		const draws = 20000
		s := newSampler(GenerateOptions{Temperature: c.temperature, TopP: c.topP})
		var got [5]float64
		for range draws {
			got[s.draw(logits)] += 1.0 / draws
		}
		for id, want := range c.want {
			if math.Abs(got[id]-want) > 0.015 || want == 0 && got[id] != 0 {
				t.Errorf("temperature %v and top-p %v gave the shares %.3f, want %.3f", c.temperature, c.topP, got, c.want)
				break
			}
		}
	}
}
