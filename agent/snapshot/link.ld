/* One flat, read-only file that starts with its entry point. `main.rs` has the same address. */
OUTPUT_FORMAT(binary)
SECTIONS {
  . = 0x200000000000;
  .text : { KEEP(*(.text.entry)) *(.text .text.*) *(.rodata .rodata.* .data.rel.ro .data.rel.ro.* .got .got.plt) }
  .data : { *(.data .data.* .bss .bss.*) }
  /DISCARD/ : { *(.eh_frame .eh_frame_hdr .gcc_except_table* .note.* .comment .interp) }
}
ASSERT(SIZEOF(.data) == 0, "the program is mapped read-only, so it can have no static variable")
