// Package private lists the operations of packages volume and fs that only gpufs itself may use. An exported name in those
// packages is a promise for all later releases, while anything here can change. The package has no locks, and its variables
// are set once, when volume and fs are initialized.
//
// To add an operation on a volume:
//
//  1. Add the method, with its comment, to the interface Volume. Declare the types that it needs in this package or below it.
//  2. Implement it in package volume, with the receiver privateVolume. It can use all that a method of volume.Volume can.
//  3. Call it as private.VolumeOf(v).Method(). It runs with the context of v.
//
// File, Memory and Server work in the same way.
//
// Packages volume and fs import this one, so it cannot name their types. In their place, the functions take small interfaces
// that those types satisfy, and panic if they are given any other type.
package private
