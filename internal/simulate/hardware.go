// Package simulate predicts how long plans take on ranks that are not there. It times each step of the real plan from a few
// measured rates, and lays the steps of several ranks out on their streams. docs/planning.md says where each rate comes from.
package simulate

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"slices"
)

// Hardware is the rates of one rank, and of the links between ranks. Its JSON is the format of a hardware file.
type Hardware struct {
	Name   string `json:"name"`
	Like   string `json:"like,omitempty"` // a file takes what it leaves out from this built-in card
	Device string `json:"device"`         // cpu or cuda
	// MemoryMiB is what is free for a rank once the device is open. Zero is no limit.
	MemoryMiB    int64 `json:"memory_mib"`
	RanksPerHost int   `json:"ranks_per_host"`

	// Products has the FLOP/s of large ones, by the dtype of their operands.
	Products ByDType `json:"product_flops"`
	// GroupedShare is the part of that which grouped products reach, and DeltaRuleShare likewise. Zero is all, and the rate of float32.
	GroupedShare   float64 `json:"grouped_share,omitempty"`
	DeltaRuleShare float64 `json:"delta_rule_share,omitempty"`
	// Attention has the rates of the quickest kernels on narrow floats, by rising head size. PlainAttention is for what those
	// do not take, such as dropout, and Float32Attention for float32.
	Attention        []Attention `json:"attention"`
	PlainAttention   Attention   `json:"plain_attention"`
	Float32Attention Attention   `json:"float32_attention"`
	// PackedExtraKeys, unless zero, replaces Attention's for short packed examples with grouped heads, which have kernels of their own.
	PackedExtraKeys float64 `json:"packed_extra_keys,omitempty"`
	// BytesPerSecond is what a fused loop reads and writes.
	BytesPerSecond float64 `json:"bytes_per_s"`
	// KernelMicros is what any kernel takes beyond its work, and CallMicros likewise a compiled call, or a wait for the host.
	KernelMicros float64 `json:"kernel_us"`
	CallMicros   float64 `json:"call_us"`

	Within  Link `json:"within_host"`
	Between Link `json:"between_hosts"` // for each rank
	// OffloadBytesPerSecond is the rate between the device and the host's pinned memory. Zero is usualOffloadRate.
	OffloadBytesPerSecond float64 `json:"offload_bytes_per_s,omitempty"`

	// Spread is the standard deviation of the cards' rates of arithmetic, as a share of their mean.
	Spread float64 `json:"spread,omitempty"`

	// Ranks is how many the job has. They go at the pace of the slowest.
	Ranks int `json:"-"`
	// Ordered is set for a deterministic run, whose gradient of attention is the plain one.
	Ordered bool `json:"-"`
}

// usualOffloadRate is about four fifths of what 16 lanes of PCIe 5 carry. It has not been measured.
const usualOffloadRate = 50e9

// ByDType has a rate for floats of each width.
type ByDType struct {
	Float32  float64 `json:"float32"`
	BFloat16 float64 `json:"bfloat16"`
	Float8   float64 `json:"float8"`
}

// Attention is the speed of attention and its gradient. A query costs as much as if it saw ExtraKeys more than it does, or in
// the gradient GradientExtraKeys, unless that is zero.
type Attention struct {
	HeadSize          int     `json:"head_size,omitempty"`
	FLOPs             float64 `json:"flops"`
	GradientFLOPs     float64 `json:"gradient_flops"`
	ExtraKeys         float64 `json:"extra_keys"`
	GradientExtraKeys float64 `json:"gradient_extra_keys,omitempty"`
}

// Link is what joins ranks. Its rates are the bytes that a rank sends in a ring, which NCCL's tests call bus bandwidth.
type Link struct {
	BytesPerSecond float64 `json:"bytes_per_s"`
	// AllReduceBytesPerSecond, if not zero, is for an all-reduce of a whole host, which its switches may add up.
	AllReduceBytesPerSecond float64 `json:"all_reduce_bytes_per_s"`
	// StartMicros is the latency of any collective, and HopMicros that of each step of its ring.
	StartMicros float64 `json:"start_us"`
	HopMicros   float64 `json:"hop_us"`
	// RampMicros says how slowly it reaches its rate: bytes that would take a time t take the root of t times this longer.
	RampMicros float64 `json:"ramp_us"`
	// Contention is the share of a collective's time that it takes from the kernels beside it.
	Contention float64 `json:"contention"`
}

func (l *Link) ramped(seconds float64) float64 {
	return seconds + math.Sqrt(seconds*l.RampMicros*micro)
}

// LinkOf returns the slowest that a group crosses.
func (h *Hardware) LinkOf(g Group) *Link {
	if g.Hosts > 1 {
		return &h.Between
	}
	return &h.Within
}

// hopper is a host of eight SXM cards with NVLink, and 400 Gb/s of InfiniBand for each. The two cards differ only in memory.
func hopper(name string, memoryMiB int64, bytesPerSecond float64) Hardware {
	return Hardware{
		Name: name, Device: "cuda", MemoryMiB: memoryMiB, RanksPerHost: 8,
		Products:     ByDType{Float32: 48e12, BFloat16: 700e12, Float8: 1320e12},
		GroupedShare: 0.75, DeltaRuleShare: 0.12,
		Attention:        []Attention{{64, 500e12, 370e12, 450, 0}, {128, 550e12, 530e12, 300, 1200}},
		PlainAttention:   Attention{FLOPs: 230e12, GradientFLOPs: 200e12, ExtraKeys: 200},
		Float32Attention: Attention{FLOPs: 30e12, GradientFLOPs: 30e12, ExtraKeys: 64},
		BytesPerSecond:   bytesPerSecond, KernelMicros: 2, CallMicros: 50,
		Within:  Link{BytesPerSecond: 362e9, AllReduceBytesPerSecond: 480e9, StartMicros: 14, HopMicros: 1.9, RampMicros: 10, Contention: 0.4},
		Between: Link{BytesPerSecond: 47e9, StartMicros: 14, HopMicros: 4, Contention: 0.2},
		Spread:  0.015, PackedExtraKeys: 400,
	}
}

// cappedH100 is the card with 96 GB of HBM2e at 2.4 TB/s that is held to 500 W, on which PyTorch's projects are timed. Its rates
// follow from its memory's, and from the 60% of the rated 989 TFLOP/s that torchao's roofline model first gave its products.
func cappedH100(name string) Hardware {
	h := hopper(name, 96_000, 2.85e12*2.4/3.35)
	share := 0.6 * 989e12 / h.Products.BFloat16
	h.Products = ByDType{share * h.Products.Float32, share * h.Products.BFloat16, share * h.Products.Float8}
	for _, a := range []*Attention{&h.Attention[0], &h.Attention[1], &h.PlainAttention, &h.Float32Attention} {
		a.FLOPs, a.GradientFLOPs = share*a.FLOPs, share*a.GradientFLOPs
	}
	return h
}

// slowest is how many times as long as the mean card the slowest of the job's takes for its arithmetic, by Blom's estimate for the
// extreme of a normal sample.
func (h *Hardware) slowest() float64 {
	n := float64(max(h.Ranks, 1))
	return 1 + h.Spread*math.Sqrt2*math.Erfinv((n-1)/(n+0.25))
}

// Card returns a built-in one.
func Card(name string) (_ Hardware, known bool) {
	switch name {
	case "h100":
		return hopper(name, 80_500, 2.85e12), true
	case "h100-500w":
		return cappedH100(name), true
	case "h200":
		return hopper(name, 142_700, 4e12), true
	}
	return Hardware{}, false
}

// CPU is a rank that has some cores with AVX2, or a part of one. Those also run its collectives.
func CPU(cores float64, ranksPerHost int) Hardware {
	products, attention := 93e9*cores, Attention{FLOPs: 65e9 * cores, GradientFLOPs: 65e9 * cores, ExtraKeys: 16}
	return Hardware{
		Name: "cpu", Device: "cpu", RanksPerHost: ranksPerHost, Products: ByDType{products, products, products},
		Attention: []Attention{attention}, PlainAttention: attention, Float32Attention: attention,
		BytesPerSecond: 12e9 * cores, KernelMicros: 1, CallMicros: 20,
		Within:  Link{BytesPerSecond: 4e9 * min(cores, 1), StartMicros: 10, HopMicros: 2, Contention: 1},
		Between: Link{BytesPerSecond: 1e9 / float64(ranksPerHost), StartMicros: 50, HopMicros: 30, Contention: 1},
	}
}

// Open returns a built-in card, or reads a file.
func Open(name string) (Hardware, error) {
	if h, known := Card(name); known {
		return h, nil
	}
	h, err := read(name)
	if errors.Is(err, fs.ErrNotExist) {
		return h, fmt.Errorf("--hardware is %q; use h100, h200, h100-500w, or a file such as `sherd measure` writes", name)
	} else if err != nil {
		return h, fmt.Errorf("--hardware %s: %w", name, err)
	}
	return h, nil
}

func read(path string) (h Hardware, err error) {
	const mostBytes = 1 << 20
	file, err := os.Open(path)
	if err != nil {
		return h, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, mostBytes+1))
	if err != nil {
		return h, err
	} else if len(text) > mostBytes {
		return h, errors.New("it is over the limit of 1 MiB")
	}
	text = bytes.TrimPrefix(text, []byte("\ufeff"))
	if err := json.Unmarshal(text, &h); err != nil {
		return h, fmt.Errorf("it is no JSON object of rates: %w", err)
	}
	base, known := Card(h.Like)
	if !known && h.Like != "" {
		return h, fmt.Errorf("like is %q; use h100, h200 or h100-500w", h.Like)
	}
	base.Name = path
	if h.Attention != nil { // or its entries would be mixed with the card's
		base.Attention = nil
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&base); err != nil {
		return base, err
	}
	return base, base.check()
}

func (h *Hardware) check() (err error) {
	const most = 1e20 // of anything, so that no time is infinite
	within := func(name string, value, least, most float64) {
		if err == nil && (value < least || value > most) {
			err = fmt.Errorf(`%s is %g; it must be from %g to %g, or be taken from a card by "like"`, name, value, least, most)
		}
	}
	if h.Device != "cpu" && h.Device != "cuda" {
		return fmt.Errorf(`device is %q; use cpu or cuda, or take it from a card by "like"`, h.Device)
	}
	if len(h.Attention) == 0 || !slices.IsSortedFunc(h.Attention, func(a, b Attention) int { return a.HeadSize - b.HeadSize }) {
		return errors.New("attention needs an entry or more, by rising head_size")
	}
	const leastRate, mostMicros = 1e3, 1e7
	within("memory_mib", float64(h.MemoryMiB), 0, 1<<30)
	within("ranks_per_host", float64(h.RanksPerHost), 1, 1<<16)
	within("product_flops.float32", h.Products.Float32, leastRate, most)
	within("product_flops.bfloat16", h.Products.BFloat16, leastRate, most)
	within("product_flops.float8", h.Products.Float8, leastRate, most)
	within("grouped_share", cmp.Or(h.GroupedShare, 1), 1e-6, 1)
	within("delta_rule_share", cmp.Or(h.DeltaRuleShare, 1), 1e-6, 1)
	within("bytes_per_s", h.BytesPerSecond, leastRate, most)
	within("kernel_us", h.KernelMicros, 0, mostMicros)
	within("call_us", h.CallMicros, 0, mostMicros)
	within("spread", h.Spread, 0, 0.2)
	within("packed_extra_keys", h.PackedExtraKeys, 0, 1<<20)
	within("offload_bytes_per_s", cmp.Or(h.OffloadBytesPerSecond, usualOffloadRate), leastRate, most)
	attention := func(name string, a Attention) {
		within(name+".flops", a.FLOPs, leastRate, most)
		within(name+".gradient_flops", a.GradientFLOPs, leastRate, most)
		within(name+".extra_keys", a.ExtraKeys, 0, 1<<20)
		within(name+".gradient_extra_keys", a.GradientExtraKeys, 0, 1<<20)
	}
	for i, a := range h.Attention {
		attention(fmt.Sprintf("attention[%d]", i), a)
	}
	attention("plain_attention", h.PlainAttention)
	attention("float32_attention", h.Float32Attention)
	link := func(name string, l Link) {
		within(name+".bytes_per_s", l.BytesPerSecond, leastRate, most)
		within(name+".all_reduce_bytes_per_s", l.AllReduceBytesPerSecond, 0, most)
		within(name+".start_us", l.StartMicros, 0, mostMicros)
		within(name+".hop_us", l.HopMicros, 0, mostMicros)
		within(name+".ramp_us", l.RampMicros, 0, mostMicros)
		within(name+".contention", l.Contention, 0, 1)
	}
	link("within_host", h.Within)
	link("between_hosts", h.Between)
	return err
}
