// Counts the pixels of a run-length encoded frame, in which each byte is the length of one run.
package main

import "C"

import (
	"runtime/debug"
	"unsafe"
)

func init() {
	// The default of 1 GB ends the same way, only later.
	debug.SetMaxStack(1 << 20)
}

// The bug: one stack frame for each run.
func countFrom(runs []byte) int {
	if len(runs) == 0 {
		return 0
	}
	return int(runs[0]) + countFrom(runs[1:])
}

//export CountPixels
func CountPixels(frame unsafe.Pointer, size C.int) C.long {
	return C.long(countFrom(C.GoBytes(frame, size)))
}

//export CountPixelsFixed
func CountPixelsFixed(frame unsafe.Pointer, size C.int) C.long {
	pixels := 0
	for _, run := range C.GoBytes(frame, size) {
		pixels += int(run)
	}
	return C.long(pixels)
}

func main() {}
